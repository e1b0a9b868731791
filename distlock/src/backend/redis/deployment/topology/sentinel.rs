//! Follows the primary that the Sentinels name.
//!
//! Each Sentinel is polled by its own background task, so a dead one delays nothing. Sentinels can
//! disagree during a failover or a partition. Every failover raises the configuration epoch, so
//! the view with the highest epoch is the one to believe.
//!
//! The tasks hold weak references, and end once [`Sentinels`] has been dropped.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use redis::{Value, cmd, from_redis_value_ref};

use super::Topology;
use super::refresh::{Refresh, RefreshTimer};
use crate::backend::BackendFuture;
use crate::backend::redis::config::Endpoint;
use crate::backend::redis::deployment::node::{Node, NodeFactory};
use crate::runtime::logging;
use crate::runtime::thread;
use crate::types::error::{Error, Result};

/// The time between polls. A manual failover makes no request fail, so only polling finds it.
const INTERVAL: Duration = Duration::from_millis(200);

/// What one Sentinel says about the primary.
#[derive(Clone, PartialEq)]
struct View {
    epoch: u64,
    primary: Endpoint,
}

pub(crate) struct Sentinels {
    factory: NodeFactory,
    /// Each Sentinel's latest view or error, or `None` before its first. `current` changes only
    /// while this mutex is held, and is locked after it.
    views: Mutex<Vec<Option<Result<View>>>>,
    /// The view that is believed, and the node of its primary. Every request reads it.
    current: RwLock<Option<(View, Arc<Node>)>>,
    refresh: Refresh,
}

impl Sentinels {
    /// Starts one task for each Sentinel, which polls it for the primary called `name`.
    pub(crate) fn start(
        sentinels: Vec<Arc<Node>>,
        name: &str,
        factory: NodeFactory,
    ) -> Result<Arc<Self>> {
        let this = Arc::new(Self {
            factory,
            views: Mutex::new(vec![None; sentinels.len()]),
            current: RwLock::default(),
            refresh: Refresh::new(),
        });
        for (index, sentinel) in sentinels.into_iter().enumerate() {
            let polling = refresh_loop(
                Arc::downgrade(&this),
                this.refresh.timer(),
                index,
                sentinel,
                name.to_owned(),
            );
            thread::runtime()?.spawn(polling);
        }
        Ok(this)
    }

    /// Stores the result of polling one Sentinel, and switches to another primary if that is due.
    fn record_view(&self, index: usize, view: Result<View>) {
        let mut views = self.views.lock();
        views[index] = Some(view);
        let received = || views.iter().flatten();
        let Some(best) = received().flatten().max_by_key(|view| view.epoch) else {
            // No Sentinel has given a view. Once all have failed, report an error, and prefer one
            // that is not transient.
            let errors = || received().filter_map(|view| view.as_ref().err());
            let best_error = errors().min_by_key(|error| error.is_transient());
            if let Some(error) = best_error.filter(|_| received().count() == views.len()) {
                self.refresh.report(Err(error.clone()));
            }
            return;
        };
        let mut current = self.current.write();
        let should_switch = match &*current {
            // The first Sentinel to reply may have missed a failover, so wait for half of them.
            None => received().count() * 2 >= views.len(),
            // A higher epoch always wins. But epochs start again when the Sentinels are set up
            // anew, so another view also wins if a majority has it and nobody still has the old
            // one.
            Some((known, _)) => {
                let agreeing = received().flatten().filter(|view| *view == best).count();
                best.epoch > known.epoch
                    || (agreeing * 2 > views.len()
                        && !received().flatten().any(|view| view == known))
            }
        };
        if should_switch {
            let kept = current
                .take()
                .filter(|(known, _)| known.primary == best.primary);
            let node =
                kept.map_or_else(|| self.factory.node(best.primary.clone()), |(_, node)| node);
            *current = Some((best.clone(), node));
            let primary = best.primary.clone();
            logging::emit(move || tracing::debug!(%primary, "the Sentinels name a primary"));
        }
        let is_known = current.is_some();
        drop((current, views));
        if should_switch {
            // The waiters must queue and subscribe on the new primary.
            self.factory.notifications.notify_all();
        }
        if is_known {
            self.refresh.report(Ok(()));
        }
    }
}

async fn refresh_loop(
    topology: Weak<Sentinels>,
    mut timer: RefreshTimer,
    index: usize,
    sentinel: Arc<Node>,
    name: String,
) {
    if !timer.wait_for_first_request().await {
        return;
    }
    loop {
        let view = fetch_view(&sentinel, &name).await;
        match topology.upgrade() {
            Some(topology) => topology.record_view(index, view),
            None => return,
        }
        timer.wait(INTERVAL).await;
    }
}

async fn fetch_view(sentinel: &Node, name: &str) -> Result<View> {
    // The address is requested second, so it is at least as new as the epoch. The first reply also
    // has an address, but that stays the old primary's until a failover has completely finished.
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
    parse_view(&replies).ok_or_else(|| Error::unavailable("a Sentinel gave an unexpected reply"))
}

fn parse_view(replies: &[Value]) -> Option<View> {
    let details: HashMap<String, String> = from_redis_value_ref(replies.first()?).ok()?;
    let (host, port) = from_redis_value_ref(replies.get(1)?).ok()?;
    // Redis Enterprise's discovery service documents no epoch. A new primary is then believed once a
    // majority names it and nobody names the old one.
    let epoch = details.get("config-epoch").map_or("0", String::as_str);
    Some(View {
        epoch: epoch.parse().ok()?,
        primary: Endpoint::Tcp(host, port),
    })
}

impl Topology for Sentinels {
    fn node(&self, _slot: u16) -> Option<Arc<Node>> {
        self.current.read().as_ref().map(|(_, node)| node.clone())
    }

    fn nodes(&self) -> Vec<Arc<Node>> {
        self.node(0).into_iter().collect()
    }

    fn next_refresh(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.refresh.next())
    }

    fn request_refresh(&self) {
        self.refresh.request_refresh();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_needs_no_epoch() {
        let strings = |words: [&str; 2]| words.map(|it| Value::BulkString(it.into())).to_vec();
        let replies = [["name", "db1"], ["10.0.0.1", "12000"]].map(strings);
        let view = parse_view(&replies.map(Value::Array)).unwrap();
        assert_eq!(view.primary.to_string(), "10.0.0.1:12000");
    }
}
