//! Follows the primary that the Sentinels name.
//!
//! Each Sentinel is polled on its own, so a dead one delays nothing. They can disagree, during a
//! failover or a partition, and the highest configuration epoch is the one to believe.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use redis::{cmd, from_redis_value_ref};

use super::Topology;
use super::refresh::{Pace, Survey};
use crate::backend::BackendFuture;
use crate::backend::redis::config::Endpoint;
use crate::backend::redis::deployment::node::{Dialer, Node};
use crate::runtime::logging;
use crate::runtime::thread;
use crate::types::error::{Error, Result};

/// A failover that is ordered by hand makes no request fail, so it has to be looked for.
const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone, PartialEq)]
struct View {
    epoch: u64,
    primary: Endpoint,
}

pub(crate) struct Sentinels {
    dialer: Dialer,
    /// What each said last; `None` before its first answer or failure.
    views: Mutex<Vec<Option<Result<View>>>>,
    current: RwLock<Option<(View, Arc<Node>)>>,
    survey: Survey,
}

impl Sentinels {
    pub(crate) fn watch(
        sentinels: Vec<Arc<Node>>,
        name: &str,
        dialer: Dialer,
    ) -> Result<Arc<Self>> {
        let this = Arc::new(Self {
            dialer,
            views: Mutex::new(vec![None; sentinels.len()]),
            current: RwLock::default(),
            survey: Survey::new(),
        });
        for (index, sentinel) in sentinels.into_iter().enumerate() {
            let polling = poll(
                Arc::downgrade(&this),
                this.survey.pace(),
                index,
                sentinel,
                name.to_owned(),
            );
            thread::runtime()?.spawn(polling);
        }
        Ok(this)
    }

    fn consider(&self, index: usize, view: Result<View>) {
        let mut views = self.views.lock();
        views[index] = Some(view);
        let heard = || views.iter().flatten();
        let Some(best) = heard().flatten().max_by_key(|view| view.epoch) else {
            let errors = || heard().filter_map(|view| view.as_ref().err());
            let telling = errors().min_by_key(|error| error.is_transient());
            if let Some(error) = telling.filter(|_| heard().count() == views.len()) {
                self.survey.report(Err(error.clone()));
            }
            return;
        };
        let mut current = self.current.write();
        let adopt = match &*current {
            // The first to answer may be one that a failover has passed by.
            None => heard().count() * 2 >= views.len(),
            // Epochs start again when Sentinels are set up anew; a majority vouches for that.
            Some((known, _)) => {
                let agreeing = heard().flatten().filter(|view| *view == best).count();
                best.epoch > known.epoch
                    || (agreeing * 2 > views.len() && !heard().flatten().any(|view| view == known))
            }
        };
        if adopt {
            let kept = current
                .take()
                .filter(|(known, _)| known.primary == best.primary);
            let node =
                kept.map_or_else(|| self.dialer.node(best.primary.clone()), |(_, node)| node);
            *current = Some((best.clone(), node));
            let primary = best.primary.clone();
            logging::emit(move || tracing::debug!(%primary, "the Sentinels name a primary"));
        }
        let is_known = current.is_some();
        drop((current, views));
        if adopt {
            self.dialer.mailboxes.stir_all();
        }
        if is_known {
            self.survey.report(Ok(()));
        }
    }
}

async fn poll(
    owner: Weak<Sentinels>,
    mut pace: Pace,
    index: usize,
    sentinel: Arc<Node>,
    name: String,
) {
    loop {
        let view = ask(&sentinel, &name).await;
        match owner.upgrade() {
            Some(owner) => owner.consider(index, view),
            None => return,
        }
        pace.rest(INTERVAL).await;
    }
}

async fn ask(sentinel: &Node, name: &str) -> Result<View> {
    // The address comes second, so it is at least as new as the epoch. The one in the first reply
    // stays the old primary's until a failover is all over.
    let commands = ["MASTER", "GET-MASTER-ADDR-BY-NAME"]
        .map(|what| cmd("SENTINEL").arg(what).arg(name).clone());
    let replies = sentinel.query(commands.into()).await.map_err(|error| {
        let text = error.to_string();
        if text.contains("No such master") {
            Error::config(format!("no primary is named {name:?}")).with_source(error)
        } else if text.contains("NOAUTH") {
            Error::config("the Sentinels need the URL option sentinel_password").with_source(error)
        } else {
            error
        }
    })?;
    let parse = || {
        let details: HashMap<String, String> = from_redis_value_ref(replies.first()?).ok()?;
        let (host, port) = from_redis_value_ref(replies.get(1)?).ok()?;
        Some(View {
            epoch: details.get("config-epoch")?.parse().ok()?,
            primary: Endpoint::Tcp(host, port),
        })
    };
    parse().ok_or_else(|| Error::unavailable("a Sentinel gave an unexpected reply"))
}

impl Topology for Sentinels {
    fn node(&self, _slot: u16) -> Option<Arc<Node>> {
        self.current.read().as_ref().map(|(_, node)| node.clone())
    }

    fn nodes(&self) -> Vec<Arc<Node>> {
        self.node(0).into_iter().collect()
    }

    fn next_survey(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.survey.next())
    }

    fn suspect(&self) {
        self.survey.suspect();
    }
}
