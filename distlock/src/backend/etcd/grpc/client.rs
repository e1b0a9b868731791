//! Sends each request to one member of the cluster, and moves to another when that one fails.
//!
//! # Algorithm
//!
//! All requests share one connection. When that is retired, the next request opens another. It tries
//! the endpoints in the URL's order, beginning after the one that failed. If one is slow to answer, the
//! next is tried beside it, and the first that answers is used.
//!
//! A request whose connection fails is sent again on the next, within the same request timeout.
//!
//! # Invariants
//!
//! - At most one connection is being opened, and all who need one share the result.
//! - [`Client::call_once`] never sends a request again once it may have run.
//! - The caller learns if its request was sent again after it may have run.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Shared};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;

use super::STORE;
use super::connection::Connection;
use super::failure::Failure;
use crate::backend::etcd::config::Config;
use crate::backend::etcd::proto::Rpc;
use crate::backend::timeout::with_timeout;
use crate::types::error::{Error, Result};

/// How long an endpoint has to answer before the next is tried beside it.
const CONNECT_STAGGER: Duration = Duration::from_millis(200);

/// How many connections one request may use. The layers above retry too, and pause before they do.
const MAX_TRIES: usize = 3;

type Connecting = Shared<BoxFuture<'static, Result<Arc<Connection>>>>;

pub(in crate::backend::etcd) struct Client {
    pub(in crate::backend::etcd) config: Arc<Config>,
    /// The latest connection, which may be opening or may have failed.
    latest: Mutex<Option<Connecting>>,
}

/// The result of a request.
pub(super) struct Sent<T> {
    pub(super) reply: Result<T, Failure>,
    /// Whether an earlier copy of the request may have run, or may still run.
    pub(super) was_repeated: bool,
}

impl Client {
    pub(in crate::backend::etcd) fn new(config: Config) -> Self {
        Self {
            config: Arc::new(config),
            latest: Mutex::default(),
        }
    }

    /// Sends a request that is safe to run twice.
    pub(in crate::backend::etcd) async fn call<R: Rpc>(
        &self,
        request: R,
    ) -> Result<R::Reply, Failure> {
        self.send(request, true).await.reply
    }

    /// Sends a request that must not run twice.
    pub(in crate::backend::etcd) async fn call_once<R: Rpc>(&self, request: R) -> Result<R::Reply> {
        Ok(self.send(request, false).await.reply?)
    }

    pub(super) async fn send<R: Rpc>(&self, request: R, may_repeat: bool) -> Sent<R::Reply> {
        self.retry(may_repeat, |connection| {
            let request = request.clone();
            async move { connection.call(request).await }
        })
        .await
    }

    /// Runs `exchange` on one connection after another, until it succeeds or no other could help.
    pub(super) async fn retry<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        may_repeat: bool,
        exchange: impl Fn(Arc<Connection>) -> F,
    ) -> Sent<T> {
        let (timeout, mut was_repeated) = (self.config.request_timeout, false);
        let tries = async {
            let mut tries_left = MAX_TRIES;
            loop {
                tries_left -= 1;
                let connection = self.connection().await?;
                let failure = match exchange(connection.clone()).await {
                    Err(failure) if failure.is_of_connection() => failure,
                    reply => return reply,
                };
                connection.retire();
                if tries_left == 0 || (failure.may_have_run() && !may_repeat) {
                    return Err(failure);
                }
                was_repeated |= failure.may_have_run();
            }
        };
        let reply = tokio::time::timeout(timeout, tries).await;
        let reply = reply.unwrap_or_else(|_| {
            if let Some(Ok(connection)) = self.latest.lock().as_ref().and_then(Shared::peek) {
                connection.note_timeout();
            }
            self.retire_if_silent_for(timeout / 2);
            Err(Error::timed_out(STORE, timeout).into())
        });
        Sent {
            reply,
            was_repeated,
        }
    }

    /// Makes later requests use a new connection if the present one has answered nothing for so long,
    /// and returns whether it did.
    pub(in crate::backend::etcd) fn retire_if_silent_for(&self, time: Duration) -> bool {
        match self.latest.lock().as_ref().and_then(Shared::peek) {
            Some(Ok(connection)) if connection.is_usable() && connection.is_silent_for(time) => {
                connection.retire();
                true
            }
            _ => false,
        }
    }

    async fn connection(&self) -> Result<Arc<Connection>> {
        let connecting = {
            let mut latest = self.latest.lock();
            let first = match latest.as_ref().map(Shared::peek) {
                Some(Some(Ok(connection))) if connection.is_usable() => {
                    return Ok(connection.clone());
                }
                Some(Some(Ok(connection))) => connection.index + 1,
                _ => 0,
            };
            latest.take_if(|it| it.peek().is_some());
            let start = || {
                let connecting = connect(self.config.clone(), first).boxed().shared();
                // It goes on even if every request that waits for it times out.
                tokio::spawn(connecting.clone());
                connecting
            };
            latest.get_or_insert_with(start).clone()
        };
        connecting.await
    }
}

async fn connect(config: Arc<Config>, first: usize) -> Result<Arc<Connection>> {
    with_timeout(config.request_timeout, STORE, async {
        let mut connection = first_to_answer(&config, first).await?;
        connection.log_in().await?;
        Ok(Arc::new(connection))
    })
    .await
}

/// If every endpoint fails, a wrong configuration is reported rather than an outage.
async fn first_to_answer(config: &Arc<Config>, first: usize) -> Result<Connection> {
    let count = config.endpoints.len();
    let mut untried = (first..first + count).map(|index| index % count);
    let (mut opening, mut errors) = (FuturesUnordered::new(), Vec::new());
    while errors.len() < count {
        opening.extend((untried.next()).map(|index| Connection::open(config.clone(), index)));
        match tokio::time::timeout(CONNECT_STAGGER, opening.next()).await {
            Ok(Some(Ok(connection))) => return Ok(connection),
            Ok(Some(Err(error))) => errors.push(error),
            Ok(None) | Err(_) => {}
        }
    }
    let error = errors.into_iter().min_by_key(Error::is_transient);
    Err(error.unwrap_or_else(|| Error::config("the URL names no host")))
}
