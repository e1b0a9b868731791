//! Acquires those keys of a request that are free, many in one round trip.
//!
//! # Algorithm
//!
//! The keys that follow the last held one are tried together, without waiting. The call keeps those
//! that come before the first refusal, and releases the others. It then waits for the refused key as
//! usual, so it never waits for a key's holder while it has a later key.
//!
//! Two calls that try at the same moment can each be refused a key because of the other. That does
//! no harm while they can still wait. A call whose wait is over takes its keys one after another
//! instead, so that one of the two succeeds.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::join_all;

use super::guard::KeyHolds;
use super::key_hold::KeyHold;
use super::key_wait::wait_for_key;
use super::reentry;
use crate::process::{LockerState, OwnedGrant, WaitDeadline, acquire_key, next_batch_size};
use crate::runtime::timeout::timeout_at;
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;

/// Adds to `holds` the keys that follow it, up to the first that is taken or must be re-entered. It
/// fails only if the store was unavailable until the end of the wait.
pub(super) async fn acquire_free_keys(
    locker: &Arc<LockerState>,
    keys: &[Arc<str>],
    options: &LockOptions,
    deadline: &WaitDeadline,
    holds: &mut KeyHolds,
) -> Result<()> {
    let mut granted = 1;
    while granted > 0 && !deadline.has_passed() {
        let early_try = deadline.for_early_try(locker.settings.request_timeout);
        let batch = keys[holds.len()..].iter().take(next_batch_size(granted));
        let batch = batch.take_while(|key| reentry::find(locker, key).is_none());
        let replies = join_all(batch.map(|key| try_key(locker, key, options, &early_try))).await;

        granted = replies.len();
        let mut errors = replies.iter().filter_map(|reply| reply.as_ref().err());
        let outage = errors.find(|error| error.is_transient()).cloned();
        let mut replies = replies.into_iter();
        let first_grants = replies.by_ref().map_while(Result::ok);
        let held_before = holds.len();
        holds.extend(first_grants.map(|grant| KeyHold::direct(grant, options.mode)));
        if holds.len() < held_before + granted {
            // In an outage the later keys are dropped, which releases them in the background.
            let outage = match outage {
                Some(error) => Some(error),
                None => release_all(replies.flatten(), &early_try).await.err(),
            };
            return outage.filter(|_| deadline.has_passed()).map_or(Ok(()), Err);
        }
    }
    Ok(())
}

/// Fails only if the store has not answered by the end of `early_try`.
async fn release_all(
    grants: impl Iterator<Item = OwnedGrant>,
    early_try: &WaitDeadline,
) -> Result<()> {
    let releases = timeout_at(
        early_try.reply_until,
        join_all(grants.map(OwnedGrant::release)),
    );
    let unanswered = || Error::unavailable("the store did not answer the release of a later key");
    releases.await.map(drop).ok_or_else(unanswered)
}

async fn try_key(
    locker: &Arc<LockerState>,
    key: &Arc<str>,
    options: &LockOptions,
    early_try: &WaitDeadline,
) -> Result<OwnedGrant> {
    let acquiring = pin!(acquire_key(locker, key, options, early_try));
    let drain_begun = pin!(locker.drain.notified());
    let reply = wait_for_key(locker, key, early_try, acquiring, drain_begun).await;
    reply.map_err(|error| error.for_key(key))
}
