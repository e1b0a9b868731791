//! One line of a worker's journal.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;

use crate::clock::Time;
use crate::workload::Kind;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// `lease` numbers the grants of one process. `at` was read before `is_held()` said yes.
    Granted {
        lease: u64,
        kind: Kind,
        asked: Time,
        at: Time,
        keys: Vec<String>,
    },
    /// `is_held()` said yes again, after `at`.
    Held { lease: u64, at: Time },
    /// The holder is about to let go. Unless `lost`, this is also a `Held`.
    Ended { lease: u64, at: Time, lost: bool },
    Fenced {
        key: String,
        asked: Time,
        answered: Time,
        number: u64,
    },
    /// The register accepted this value.
    Wrote { key: String, value: u64 },
    /// The register refused a fencing number.
    Refused,
    /// The process now keeps this many waiters that it does not poll.
    Unpolled { count: usize },
    /// It could not take the key of one of them, although nobody else wanted it.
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
                asked,
                at,
                keys,
            } => {
                write!(
                    f,
                    "granted {lease} {kind:?} {} {} {}",
                    ns(asked),
                    ns(at),
                    keys.join(" ")
                )
            }
            Self::Held { lease, at } => write!(f, "held {lease} {}", ns(at)),
            Self::Ended { lease, at, lost } => write!(f, "ended {lease} {} {lost}", ns(at)),
            Self::Fenced {
                key,
                asked,
                answered,
                number,
            } => {
                write!(f, "fenced {key} {} {} {number}", ns(asked), ns(answered))
            }
            Self::Wrote { key, value } => write!(f, "wrote {key} {value}"),
            Self::Refused => f.write_str("refused"),
            Self::Unpolled { count } => write!(f, "unpolled {count}"),
            Self::Blocked { key } => write!(f, "blocked {key}"),
            Self::Idle => f.write_str("idle"),
        }
    }
}

impl Event {
    pub fn parse(line: &str) -> Option<Self> {
        let time = |word: &str| word.parse().ok().map(Duration::from_nanos);
        Some(match line.split(' ').collect::<Vec<_>>()[..] {
            ["granted", lease, kind, asked, at, ref keys @ ..] => Self::Granted {
                lease: lease.parse().ok()?,
                kind: Kind::from_str(kind, true).ok()?,
                asked: time(asked)?,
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
            ["fenced", key, asked, answered, number] => Self::Fenced {
                key: key.to_owned(),
                asked: time(asked)?,
                answered: time(answered)?,
                number: number.parse().ok()?,
            },
            ["wrote", key, value] => Self::Wrote {
                key: key.to_owned(),
                value: value.parse().ok()?,
            },
            ["refused"] => Self::Refused,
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
