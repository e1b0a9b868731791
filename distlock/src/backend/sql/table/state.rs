//! The holders and waiters of one key, and what each operation does to them. It does no I/O.
//!
//! Every process applies the same operations in the same order, so all of them reach the same state.
//! **These rules are therefore part of the stored format.** A release that applied an operation
//! differently could see a key as free that another release sees as held.
//!
//! # Invariants
//!
//! - All holders have the same mode, and there are no more of them than that mode admits.
//! - A token becomes a holder only through an `Acquire` of its own.
//! - A holder's expiry moves earlier only through its `Release`.
//! - Applying an operation twice in a row has the same effect as applying it once.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::types::options::Mode;
use crate::types::status::Holder;

/// A duration, or a time on the database's clock since 1970, in microseconds.
pub(super) type Micros = u64;

/// The most readers or permit holders of one key. Every write to a key reads all of them.
pub(super) const MAX_HOLDERS: usize = 1000;

/// Rounds up, because a key may last longer than promised but never shorter.
pub(super) fn micros(duration: Duration) -> Micros {
    Micros::try_from(duration.as_nanos().div_ceil(1000)).unwrap_or(Micros::MAX)
}

/// One statement's write to one row.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Write {
    /// When the database began the statement.
    pub(super) time: Micros,
    /// A random number, by which the writer recognizes its write.
    pub(super) id: u64,
}

/// What a write does for one owner token.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Operation {
    /// Takes the key for `lease` if that is possible. Otherwise it keeps a place in the queue for
    /// `place`, unless that is zero. A waiter that had lost its place gives its first time of arrival
    /// as `arrived`, and is put back there.
    Acquire {
        mode: Mode,
        lease: Micros,
        place: Micros,
        arrived: Micros,
        process: Holder,
    },
    /// Makes a holder's key last for at least `lease`.
    Renew { lease: Micros },
    /// Leaves the queue, or frees the key once `keep` has passed.
    Release { keep: Micros },
    /// Makes every acquire of this token fail for `duration`.
    Cancel { duration: Micros },
}

impl Operation {
    /// The longest that anything which this operation stores can last.
    pub(super) fn max_duration(&self) -> Micros {
        match *self {
            Self::Acquire { lease, place, .. } => lease.max(place),
            Self::Renew { lease } => lease,
            Self::Release { keep } => keep,
            Self::Cancel { duration } => duration,
        }
    }
}

/// A holder or a waiter.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    pub(super) mode: Mode,
    /// When it was granted the key, or joined the queue.
    pub(super) since: Micros,
    /// When it expires.
    pub(super) until: Micros,
    /// The id of the last write that acquired or renewed for it.
    pub(super) write_id: u64,
    /// Whether it is a holder that is kept only for `min_hold`.
    pub(super) is_released: bool,
    pub(super) process: Holder,
}

/// Each collection is indexed by owner token.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct State {
    pub(super) holders: BTreeMap<String, Entry>,
    /// The first is the next to be served.
    pub(super) waiters: Vec<(String, Entry)>,
    /// Until when each token's acquires fail.
    pub(super) cancelled: BTreeMap<String, Micros>,
}

impl State {
    /// Removes everything that has expired at `now`. Each write begins with this.
    pub(super) fn expire(&mut self, now: Micros) {
        self.holders.retain(|_, holder| holder.until > now);
        self.waiters.retain(|(_, waiter)| waiter.until > now);
        self.cancelled.retain(|_, until| *until > now);
    }

    /// Applies one operation of `write`. It returns whether `token` holds the key after an acquire or a
    /// renewal, or held it before a release.
    pub(super) fn apply(&mut self, write: Write, token: &str, operation: &Operation) -> bool {
        let after = |duration: Micros| write.time.saturating_add(duration);
        match *operation {
            Operation::Acquire { .. } if self.cancelled.contains_key(token) => false,
            Operation::Acquire { lease, .. } if self.holders.contains_key(token) => {
                self.renew(token, after(lease), write)
            }
            Operation::Acquire {
                mode,
                lease,
                place,
                arrived,
                ref process,
            } => {
                let entry = |since, until| Entry {
                    mode,
                    since,
                    until,
                    write_id: write.id,
                    is_released: false,
                    process: process.clone(),
                };
                let is_admitted = self.admits(token, mode);
                if is_admitted {
                    self.waiters.retain(|(other, _)| other != token);
                    (self.holders).insert(token.to_owned(), entry(write.time, after(lease)));
                } else if place > 0 {
                    self.enqueue(token, entry(arrived, after(place)), write);
                }
                is_admitted
            }
            Operation::Renew { lease } => self.renew(token, after(lease), write),
            Operation::Release { keep } => self.release(token, (keep > 0).then(|| after(keep))),
            Operation::Cancel { duration } => {
                let until = self.cancelled.entry(token.to_owned()).or_default();
                *until = after(duration).max(*until);
                false
            }
        }
    }

    /// Whether `token` could hold the key together with the holders and all the waiters ahead of it.
    pub(super) fn admits(&self, token: &str, mode: Mode) -> bool {
        let ahead = &self.waiters[..self.position(token).unwrap_or(self.waiters.len())];
        let mut others = (self.holders.values()).chain(ahead.iter().map(|(_, waiter)| waiter));
        self.holders.len() + ahead.len() < mode.capacity().min(MAX_HOLDERS)
            && others.all(|other| other.mode == mode)
    }

    /// How many waiters are ahead of `token`, if it is in the queue.
    pub(super) fn position(&self, token: &str) -> Option<usize> {
        self.waiters.iter().position(|(other, _)| other == token)
    }

    /// The holder with this token, unless it has released the key.
    pub(super) fn active_holder(&self, token: &str) -> Option<&Entry> {
        self.holders.get(token).filter(|it| !it.is_released)
    }

    /// Whether a holder or a waiter is still to write to the row.
    pub(super) fn is_in_use(&self) -> bool {
        !self.waiters.is_empty() || self.holders.values().any(|it| !it.is_released)
    }

    /// The number of holders, waiters and cancelled tokens.
    pub(super) fn len(&self) -> usize {
        self.holders.len() + self.waiters.len() + self.cancelled.len()
    }

    /// When the last of them expires, or `None` if there is none.
    pub(super) fn last_expiry(&self) -> Option<Micros> {
        let entries = (self.holders.values()).chain(self.waiters.iter().map(|(_, waiter)| waiter));
        let cancelled = self.cancelled.values().copied();
        entries.map(|it| it.until).chain(cancelled).max()
    }

    /// A `since` of zero in `entry` marks a new waiter.
    fn enqueue(&mut self, token: &str, mut entry: Entry, write: Write) {
        if let Some((_, waiter)) = self.waiters.iter_mut().find(|(other, _)| other == token) {
            waiter.until = waiter.until.max(entry.until);
            waiter.write_id = write.id;
            return;
        }
        let first_later = match entry.since {
            0 => None,
            arrived => (self.waiters.iter()).position(|(_, other)| other.since > arrived),
        };
        if entry.since == 0 {
            entry.since = write.time;
        }
        let position = first_later.unwrap_or(self.waiters.len());
        self.waiters.insert(position, (token.to_owned(), entry));
    }

    fn renew(&mut self, token: &str, until: Micros, write: Write) -> bool {
        let Some(holder) = self.holders.get_mut(token).filter(|it| !it.is_released) else {
            return false;
        };
        holder.until = holder.until.max(until);
        holder.write_id = write.id;
        true
    }

    fn release(&mut self, token: &str, keep_until: Option<Micros>) -> bool {
        self.waiters.retain(|(other, _)| other != token);
        let Some(until) = keep_until else {
            return self.holders.remove(token).is_some();
        };
        let Some(holder) = self.holders.get_mut(token) else {
            return false;
        };
        if !holder.is_released {
            (holder.until, holder.is_released) = (until, true);
        }
        true
    }
}
