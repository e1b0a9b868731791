//! Combines what the servers of a Redlock say about one lock.
//!
//! The servers can differ. A holder needs only a majority of them, so no one server need have every
//! reader, and a minority can still have a hold that was released or was never granted.

use std::collections::BTreeMap;

use super::votes::Votes;
use crate::backend::redis::deployment::ServerStatus;
use crate::backend::redis::protocol::{is_released, owner_token, parse_holder};
use crate::types::status::Status;

/// What the servers say about one owner token.
#[derive(Default)]
struct Tally {
    /// How many of them have it.
    servers: usize,
    /// Whether any has it as released. The release may still be on its way to the others.
    is_released: bool,
}

/// The times come from a server that has the same mode, and then the same holder, as most others.
pub(super) fn combine(votes: &Votes<Option<ServerStatus>>) -> Option<Status> {
    let replies = || votes.replies().flatten();
    let leader = replies().max_by_key(|reply| {
        let same_mode = || replies().filter(|other| other.is_shared == reply.is_shared);
        let same_holder = same_mode().filter(|other| other.status.holder == reply.status.holder);
        (same_mode().count(), same_holder.count())
    })?;
    let mut status = leader.status.clone();

    let mut tallies = BTreeMap::<_, Tally>::new();
    let same_mode = replies().filter(|reply| reply.is_shared == leader.is_shared);
    for hold in same_mode.flat_map(|reply| &reply.holds) {
        if let Some(token) = owner_token(hold) {
            let tally = tallies.entry(token.as_bytes()).or_default();
            tally.servers += 1;
            tally.is_released |= is_released(hold);
        }
    }

    if !leader.is_shared {
        // The servers may have several tokens of the holder's process, from earlier holds.
        tallies.retain(|token, _| parse_holder(token) == status.holder);
        let current = tallies.values().max_by_key(|tally| tally.servers);
        status.is_released = current.is_some_and(|tally| tally.is_released);
        return Some(status);
    }

    // A hold counts if it has a majority together with the servers that did not reply.
    let without_reply = votes.0.len() - votes.replies().count();
    tallies.retain(|_, tally| tally.servers + without_reply >= votes.majority());
    if !tallies.is_empty() {
        status.holders = tallies.keys().filter_map(|it| parse_holder(it)).collect();
        status.is_released = tallies.values().all(|tally| tally.is_released);
        let holder = status.holder.filter(|it| status.holders.contains(it));
        status.holder = holder.or_else(|| status.holders.first().cloned());
    }
    Some(status)
}
