//! Whether work goes on.

use std::collections::HashSet;
use std::time::Duration;

use crate::clock::Time;
use crate::history::{History, ProcessId};

/// For work to resume, and for the store to empty. A dead holder's `ttl`, a request timeout and a
/// frozen waiter's claim add up to 4 s, and a queue lasts 5 s; the rest is for a loaded machine.
pub const BOUND: Duration = Duration::from_secs(12);

/// Since `since`, every process has been granted a lock and every key held; or which has not.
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

/// Since `since`, this process has been granted each of these keys; or which it has not.
pub fn served(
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
