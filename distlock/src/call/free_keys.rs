//! Acquires those keys of a request that are free, many in one round trip.
//!
//! # Algorithm
//!
//! The keys that follow the last held one are tried together, without waiting. The call keeps those
//! that come before the first refusal, and releases the others. It then waits for the refused key as
//! usual, so it never waits for a key while it holds a later one.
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
use crate::types::error::Result;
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
        let one_try = deadline.for_one_try(locker.settings.request_timeout);
        let batch = keys[holds.len()..].iter().take(next_batch_size(granted));
        let batch = batch.take_while(|key| reentry::find(locker, key).is_none());
        let replies = join_all(batch.map(|key| try_key(locker, key, options, &one_try))).await;

        granted = replies.len();
        let mut replies = replies.into_iter();
        while let Some(reply) = replies.next() {
            match reply {
                Ok(grant) => holds.push(KeyHold::direct(grant, options.mode)),
                // In an outage the later keys are dropped, which releases them in the background.
                Err(error) if error.is_transient() && deadline.has_passed() => return Err(error),
                Err(error) if error.is_transient() => return Ok(()),
                Err(_) => {
                    join_all(replies.flatten().map(OwnedGrant::release)).await;
                    return Ok(());
                }
            }
        }
    }
    Ok(())
}

async fn try_key(
    locker: &Arc<LockerState>,
    key: &Arc<str>,
    options: &LockOptions,
    one_try: &WaitDeadline,
) -> Result<OwnedGrant> {
    let acquiring = pin!(acquire_key(locker, key, options, one_try));
    let drain_begun = pin!(locker.drain.notified());
    let reply = wait_for_key(locker, key, one_try, acquiring, drain_begun).await;
    reply.map_err(|error| error.for_key(key))
}
