//! Sends a request to all servers of a Redlock at once, and decides how long to wait for slow ones.
//!
//! Replies are collected until one of these holds:
//!
//! - The caller's test says that the result is decided, or every request has finished.
//! - So many servers have failed that a quorum is impossible.
//! - A quorum has replied, and the others are unhealthy or have had `SLOW_SERVER_WAIT` more.
//!
//! A server that has not replied never counts towards a majority, so stopping early cannot turn
//! into a false grant.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use crate::backend::BackendFuture;
use crate::backend::redis::deployment::Deployment;
use crate::runtime::timeout;
use crate::types::error::{Error, Result};

/// How long to wait for the other servers, once a quorum has replied without deciding the result.
const SLOW_SERVER_WAIT: Duration = Duration::from_millis(100);

/// The requests that have not finished, each with the index of its server.
pub(super) type PendingVotes<T> = FuturesUnordered<BoxFuture<'static, (usize, Result<T>)>>;

/// The result from each server, or `None` for one whose request has not finished.
pub(super) struct Votes<T>(pub(super) Vec<Option<Result<T>>>);

impl<T> Votes<T> {
    /// The smallest number of servers that is a majority.
    pub(super) fn majority(&self) -> usize {
        self.0.len() / 2 + 1
    }

    /// The replies that are not errors.
    pub(super) fn replies(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten().flatten()
    }

    pub(super) fn count(&self, test: impl Fn(&T) -> bool) -> usize {
        self.replies().filter(|reply| test(reply)).count()
    }

    pub(super) fn has_majority(&self, test: impl Fn(&T) -> bool) -> bool {
        self.count(test) >= self.majority()
    }

    /// Whether so many replies pass `test` that the remaining servers cannot form a majority.
    pub(super) fn prevents_majority(&self, test: impl Fn(&T) -> bool) -> bool {
        self.count(test) > self.0.len() - self.majority()
    }

    /// Whether a majority of the servers has replied without an error, whatever they said.
    pub(super) fn has_quorum(&self) -> bool {
        self.has_majority(|_| true)
    }

    pub(super) fn require_quorum(&self) -> Result<()> {
        self.has_quorum().then_some(()).ok_or_else(|| self.error())
    }

    fn errors(&self) -> impl Iterator<Item = &Error> {
        self.0
            .iter()
            .flatten()
            .filter_map(|vote| vote.as_ref().err())
    }

    /// The error for a request that reached no majority. It is a `Config` error only if the errors
    /// that are not transient would prevent a majority by themselves.
    pub(super) fn error(&self) -> Error {
        let message = format!("no majority of the {} Redis servers", self.0.len());
        let permanent = self.errors().filter(|error| !error.is_transient());
        let is_permanent = permanent.count() > self.0.len() - self.majority();
        let cause = self
            .errors()
            .min_by_key(|error| error.is_transient() == is_permanent);
        let error = if is_permanent {
            Error::config(message)
        } else {
            Error::unavailable(message)
        };
        cause.cloned().into_iter().fold(error, Error::with_source)
    }
}

/// Runs `requests`, one for each of `servers` in order, until one of the conditions above holds. It
/// returns the results so far, and the requests that have not finished.
pub(super) async fn collect<T: 'static>(
    servers: &[Arc<Deployment>],
    requests: impl Iterator<Item = BackendFuture<'static, T>>,
    is_decided: impl Fn(&Votes<T>) -> bool,
) -> (Votes<T>, PendingVotes<T>) {
    let numbered = requests
        .enumerate()
        .map(|(index, request)| request.map(move |vote| (index, vote)).boxed());
    let mut pending: PendingVotes<T> = numbered.collect();
    let mut votes = Votes(servers.iter().map(|_| None).collect());
    let mut slow_server_timer = pin!(timeout::sleep(SLOW_SERVER_WAIT));
    loop {
        let has_quorum = votes.has_quorum();
        let mut without_reply = servers
            .iter()
            .zip(&votes.0)
            .filter(|(_, vote)| vote.is_none());
        let is_quorum_impossible = votes.errors().count() > servers.len() - votes.majority();
        let is_over = is_quorum_impossible
            || is_decided(&votes)
            || (has_quorum && without_reply.all(|(server, _)| is_unhealthy(server)));
        // Even when the wait is over, each request is polled once, because that is what sends it.
        let next = match is_over {
            true => pending.next().now_or_never().flatten(),
            false => tokio::select! {
                biased;
                next = pending.next() => next,
                () = &mut slow_server_timer, if has_quorum => None,
            },
        };
        match next {
            Some((index, vote)) => votes.0[index] = Some(vote),
            None => return (votes, pending),
        }
    }
}

/// Whether the server has lately failed to connect or to reply, and so is not worth waiting for.
fn is_unhealthy(server: &Deployment) -> bool {
    let node = server.router.topology.node(0);
    node.is_none_or(|node| node.target.is_failing() || node.is_stalled_for(SLOW_SERVER_WAIT))
}
