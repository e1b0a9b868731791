//! The events that a worker records. Each is one line of its journal.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;

use crate::clock::Time;
use crate::workload::{Call, Kind};

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A lock was acquired. `lease` numbers the grants within one process. The clock was read as
    /// `at` just before `is_held()` returned true.
    Granted {
        lease: u64,
        kind: Kind,
        call: Call,
        requested: Time,
        at: Time,
        keys: Vec<String>,
    },
    /// `is_held()` returned true again, just after `at`.
    Held { lease: u64, at: Time },
    /// The holder is about to release the lock. Unless `lost` is set, it still held it at `at`.
    Ended { lease: u64, at: Time, lost: bool },
    /// The store issued a fencing number.
    Fenced {
        key: String,
        requested: Time,
        replied: Time,
        number: u64,
    },
    /// The register accepted this value.
    Wrote { key: String, value: u64 },
    /// The register rejected a read or a write because its fencing number was stale.
    Rejected,
    /// The process now keeps this many waiters that it does not poll.
    Unpolled { count: usize },
    /// The process could not acquire the key of an unpolled waiter, although nobody else wanted it.
    Blocked { key: String },
    /// Every task has finished.
    Idle,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ns = Duration::as_nanos;
        match self {
            Self::Granted {
                lease,
                kind,
                call,
                requested,
                at,
                keys,
            } => {
                write!(
                    f,
                    "granted {lease} {} {} {} {} {}",
                    kind.to_possible_value().ok_or(fmt::Error)?.get_name(),
                    call.to_possible_value().ok_or(fmt::Error)?.get_name(),
                    ns(requested),
                    ns(at),
                    keys.join(" ")
                )
            }
            Self::Held { lease, at } => write!(f, "held {lease} {}", ns(at)),
            Self::Ended { lease, at, lost } => write!(f, "ended {lease} {} {lost}", ns(at)),
            Self::Fenced {
                key,
                requested,
                replied,
                number,
            } => {
                write!(f, "fenced {key} {} {} {number}", ns(requested), ns(replied))
            }
            Self::Wrote { key, value } => write!(f, "wrote {key} {value}"),
            Self::Rejected => f.write_str("rejected"),
            Self::Unpolled { count } => write!(f, "unpolled {count}"),
            Self::Blocked { key } => write!(f, "blocked {key}"),
            Self::Idle => f.write_str("idle"),
        }
    }
}

impl Event {
    /// Parses what `Display` writes.
    pub fn parse(line: &str) -> Option<Self> {
        let time = |word: &str| word.parse().ok().map(Duration::from_nanos);
        Some(match line.split(' ').collect::<Vec<_>>()[..] {
            ["granted", lease, kind, call, requested, at, ref keys @ ..] => Self::Granted {
                lease: lease.parse().ok()?,
                kind: Kind::from_str(kind, true).ok()?,
                call: Call::from_str(call, true).ok()?,
                requested: time(requested)?,
                at: time(at)?,
                keys: keys.iter().map(|&key| key.to_owned()).collect(),
            },
            ["held", lease, at] => Self::Held {
                lease: lease.parse().ok()?,
                at: time(at)?,
            },
            ["ended", lease, at, lost] => Self::Ended {
                lease: lease.parse().ok()?,
                at: time(at)?,
                lost: lost.parse().ok()?,
            },
            ["fenced", key, requested, replied, number] => Self::Fenced {
                key: key.to_owned(),
                requested: time(requested)?,
                replied: time(replied)?,
                number: number.parse().ok()?,
            },
            ["wrote", key, value] => Self::Wrote {
                key: key.to_owned(),
                value: value.parse().ok()?,
            },
            ["rejected"] => Self::Rejected,
            ["unpolled", count] => Self::Unpolled {
                count: count.parse().ok()?,
            },
            ["blocked", key] => Self::Blocked {
                key: key.to_owned(),
            },
            ["idle"] => Self::Idle,
            _ => return None,
        })
    }
}
