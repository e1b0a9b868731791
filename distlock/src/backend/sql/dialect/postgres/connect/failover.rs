//! Tries hosts or addresses in their order, so that one that never answers does not use up the time.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use crate::types::error::{Error, Result};

/// Returns the result of the first candidate that succeeds.
///
/// Each candidate gets an equal share of the time that is left before `until`, and `attempt` is
/// told when that share ends. The next one starts then, or after a failure. An attempt is not
/// cancelled when its share ends, so a slow server can still win, and each attempt must apply its
/// own timeout.
///
/// If all fail, the error has all their messages, and the kind of the last failure.
pub(super) async fn first_success<C, T, F: Future<Output = Result<T>>>(
    candidates: Vec<C>,
    until: Instant,
    attempt: impl Fn(C, Instant) -> F,
) -> Result<T> {
    let mut candidates = candidates.into_iter();
    let mut running = FuturesUnordered::new();
    let mut errors: Vec<Error> = Vec::new();
    loop {
        let (now, left) = (Instant::now(), candidates.len().max(1) as u32);
        let share_end = now + until.saturating_duration_since(now) / left;
        running.extend(candidates.next().map(|it| attempt(it, share_end)));
        let finished = match candidates.len() {
            0 => Ok(running.next().await),
            _ => timeout_at(share_end, running.next()).await,
        };
        match finished {
            Ok(Some(Ok(success))) => return Ok(success),
            Ok(Some(Err(error))) => errors.push(error),
            Ok(None) => return Err(combine(errors)),
            Err(_) => {}
        }
    }
}

fn combine(errors: Vec<Error>) -> Error {
    let mut messages = Vec::from_iter(errors.iter().map(Error::to_string));
    messages.dedup();
    match errors.last() {
        Some(last) => Error::new(last.kind(), messages.join("; ")),
        None => Error::unavailable("PostgreSQL: the host has no address"),
    }
}
