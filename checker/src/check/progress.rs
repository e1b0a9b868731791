//! Checks that the workers keep acquiring locks.

use std::collections::HashSet;
use std::time::Duration;

use crate::clock::Time;
use crate::history::{History, ProcessId};

/// The time limit for work to resume after a fault, and for the store to empty at the end.
///
/// A dead holder's `ttl`, a request timeout and a frozen waiter's hand-off lease add up to 4 s, and
/// a wait queue expires after 5 s. The rest is a margin. The limit is measured by a
/// [`LoadAdjustedTimer`](crate::wait::LoadAdjustedTimer).
pub const LIMIT: Duration = Duration::from_secs(12);

/// Checks that, since `since`, every process has acquired a lock and every key has been held. The
/// error names one that has not.
pub fn resumed(
    history: &History,
    processes: &[ProcessId],
    keys: &[String],
    since: Time,
) -> Result<(), String> {
    let is_stale = |last: Option<&Time>| last.is_none_or(|&at| at < since);
    if let Some(process) = processes
        .iter()
        .find(|p| is_stale(history.last_grant.get(p)))
    {
        return Err(format!("process {process} was granted nothing"));
    }
    match keys
        .iter()
        .find(|&key| is_stale(history.last_held.get(key)))
    {
        Some(key) => Err(format!("nobody held {key}")),
        None => Ok(()),
    }
}

/// Checks that, since `since`, this process has acquired each of these keys. The error names one
/// that it has not.
pub fn acquired_each(
    history: &History,
    process: ProcessId,
    keys: &[String],
    since: Time,
) -> Result<(), String> {
    let own = history.leases.iter();
    let own = own.filter(|lease| lease.process == process && lease.from >= since);
    let granted = HashSet::<_>::from_iter(own.flat_map(|lease| &lease.keys));
    match keys.iter().find(|key| !granted.contains(key)) {
        Some(key) => Err(format!("process {process} was not granted {key}")),
        None => Ok(()),
    }
}
