//! Asks the servers of a quorum at once, and decides how long the slow ones are worth waiting for.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use crate::backend::BackendFuture;
use crate::backend::redis::deployment::Server;
use crate::runtime::timeout;
use crate::types::error::{Error, Result};

/// How long the rest are waited for, once a majority has answered without settling the matter.
const GRACE: Duration = Duration::from_millis(100);

pub(crate) type Pending<T> =
    FuturesUnordered<futures_util::future::BoxFuture<'static, (usize, Result<T>)>>;

/// One place for each server; `None` where no answer has come.
pub(crate) struct Votes<T>(pub(crate) Vec<Option<Result<T>>>);

impl<T> Votes<T> {
    pub(crate) fn majority(&self) -> usize {
        self.0.len() / 2 + 1
    }

    pub(crate) fn answers(&self) -> impl Iterator<Item = &T> {
        self.0.iter().flatten().flatten()
    }

    pub(crate) fn count(&self, test: impl Fn(&T) -> bool) -> usize {
        self.answers().filter(|answer| test(answer)).count()
    }

    pub(crate) fn carries(&self, test: impl Fn(&T) -> bool) -> bool {
        self.count(test) >= self.majority()
    }

    /// Whether so many answers pass `test` that the others cannot make a majority.
    pub(crate) fn blocks(&self, test: impl Fn(&T) -> bool) -> bool {
        self.count(test) > self.0.len() - self.majority()
    }

    fn errors(&self) -> impl Iterator<Item = &Error> {
        self.0
            .iter()
            .flatten()
            .filter_map(|vote| vote.as_ref().err())
    }

    /// Why no majority was had. It is a `Config` error only if such errors alone rule one out.
    pub(crate) fn failure(&self) -> Error {
        let message = format!("no majority of the {} Redis servers", self.0.len());
        let lasting = self.errors().filter(|error| !error.is_transient());
        let is_hopeless = lasting.count() > self.0.len() - self.majority();
        let cause = self
            .errors()
            .min_by_key(|error| error.is_transient() == is_hopeless);
        let error = if is_hopeless {
            Error::config(message)
        } else {
            Error::unavailable(message)
        };
        cause.cloned().into_iter().fold(error, Error::with_source)
    }
}

/// Collects answers until `settled`, or until more are not worth waiting for. The requests that
/// are still under way come back too.
pub(crate) async fn poll<T: 'static>(
    servers: &[Arc<Server>],
    requests: impl Iterator<Item = BackendFuture<'static, T>>,
    settled: impl Fn(&Votes<T>) -> bool,
) -> (Votes<T>, Pending<T>) {
    let numbered = requests
        .enumerate()
        .map(|(index, request)| request.map(move |vote| (index, vote)).boxed());
    let mut pending: Pending<T> = numbered.collect();
    let mut votes = Votes(servers.iter().map(|_| None).collect());
    let mut grace = pin!(timeout::sleep(GRACE));
    loop {
        let enough_heard = votes.carries(|_| true);
        let mut unheard = servers
            .iter()
            .zip(&votes.0)
            .filter(|(_, vote)| vote.is_none());
        let is_hopeless = votes.errors().count() > servers.len() - votes.majority();
        let is_over = is_hopeless
            || settled(&votes)
            || (enough_heard && unheard.all(|(server, _)| is_sick(server)));
        // Even then each request is polled once, which is what sends it.
        let next = match is_over {
            true => pending.next().now_or_never().flatten(),
            false => tokio::select! {
                biased;
                next = pending.next() => next,
                () = &mut grace, if enough_heard => None,
            },
        };
        match next {
            Some((index, vote)) => votes.0[index] = Some(vote),
            None => return (votes, pending),
        }
    }
}

fn is_sick(server: &Server) -> bool {
    let node = server.router.topology.node(0);
    node.is_none_or(|node| node.target.is_failing() || node.is_silent_for(GRACE))
}
