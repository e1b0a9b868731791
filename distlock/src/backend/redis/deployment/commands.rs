//! Plain commands on one lock, for the forms that do not go through `lock.lua`.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use redis::{Cmd, Value, cmd};

use super::router::{Exchange, Route, Router};
use crate::backend::redis::connection::Link;
use crate::backend::redis::connection::errors::first_refusal;
use crate::backend::redis::connection::pipeline::{Access, Manner, Payload};
use crate::backend::redis::connection::reply::{Failure, Outcome};
use crate::types::error::Result;

/// Each sending is counted in `unanswered` for as long as it might still run.
pub(crate) async fn send_counted(
    router: &Router,
    route: Route,
    commands: impl Fn(&Link) -> Vec<Cmd>,
    unanswered: &AtomicU32,
) -> Result<Exchange> {
    let talk = |link: Arc<Link>, manner| {
        let commands = commands(&link);
        async move {
            unanswered.fetch_add(1, Ordering::SeqCst);
            let outcome = submit(&link, manner, commands).await;
            if matches!(
                outcome,
                Ok(_) | Err(Failure::Unsent(_) | Failure::Withheld(_))
            ) {
                unanswered.fetch_sub(1, Ordering::SeqCst);
            }
            outcome
        }
    };
    router.converse(route, talk).await
}

/// Sends the acquire that puts a held key back, unless the ticket's release has begun.
pub(crate) async fn send_restore(
    router: &Router,
    slot: u16,
    commands: impl Fn(&Link) -> Vec<Cmd>,
    unanswered: &AtomicU32,
    released: &AtomicBool,
) -> Result<()> {
    // A release sets `released` and then reads `unanswered`. So either this sees the release, or
    // the release sees this, and is repeated.
    unanswered.fetch_add(1, Ordering::SeqCst);
    let route = Route::new(slot, Access::Restore);
    let sent = match released.load(Ordering::SeqCst) {
        true => Ok(()),
        false => (send_counted(router, route, commands, unanswered).await).map(drop),
    };
    unanswered.fetch_sub(1, Ordering::SeqCst);
    sent
}

/// Answers with a value for each command. A cluster node that is importing their slot wants
/// `ASKING` before each one.
pub(crate) async fn submit(link: &Link, manner: Manner, commands: Vec<Cmd>) -> Outcome {
    if !manner.asking {
        return link.submit(Payload::Commands(commands), manner).await;
    }
    let pairs = (commands.into_iter()).flat_map(|command| [cmd("ASKING"), command]);
    let replies = link
        .submit(Payload::Commands(pairs.collect()), manner)
        .await?;
    if first_refusal(&replies).is_some() {
        return Ok(replies);
    }
    let replies = replies.into_sequence().unwrap_or_default().into_iter();
    Ok(Value::Array(replies.skip(1).step_by(2).collect()))
}

/// Keeps a request that may have run from being sent again: a second eviction would hit the
/// successor.
pub(crate) fn only_once(outcome: Outcome) -> Outcome {
    outcome.map_err(|failure| match failure {
        Failure::Cut(error) => Failure::Silent(error),
        failure => failure,
    })
}
