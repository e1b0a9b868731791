//! One operation on one lock.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use super::keys::{Helper, Names, slot};
use crate::types::options::Mode;

/// Whose operation it is, on which lock. Names are spelt out only when they are sent.
pub(crate) struct Subject {
    pub(crate) names: Arc<Names>,
    pub(crate) key: Arc<str>,
    pub(crate) serial: u64,
    pub(crate) mode: Mode,
    /// Acquires that were submitted and might still run. The link that carries one counts it off.
    unanswered: AtomicU32,
    /// Whether any operation has been written to a connection.
    written: AtomicBool,
    /// The time in the value of its `SET`, which lets a release compare the value whole.
    pub(crate) since: AtomicU64,
}

impl Subject {
    pub(crate) fn new(names: &Arc<Names>, key: &Arc<str>, serial: u64, mode: Mode) -> Arc<Self> {
        Arc::new(Self {
            names: names.clone(),
            key: key.clone(),
            serial,
            mode,
            unanswered: AtomicU32::new(0),
            written: AtomicBool::new(false),
            since: AtomicU64::new(0),
        })
    }

    pub(crate) fn slot(&self) -> u16 {
        slot(&self.names.lock(&self.key))
    }

    pub(crate) fn unanswered(&self) -> u32 {
        self.unanswered.load(Ordering::SeqCst)
    }

    pub(crate) fn was_written(&self) -> bool {
        self.written.load(Ordering::SeqCst)
    }

    pub(crate) fn mode_name(&self) -> Cow<'static, str> {
        match self.mode {
            Mode::Exclusive => "x".into(),
            Mode::Shared => "s".into(),
            Mode::Permits(permits) => format!("p{permits}").into(),
        }
    }
}

/// The first three are fast paths for an exclusive lock. The rest are operations of `lock.lua`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    /// `SET NX PX`.
    Take,
    /// `release.lua`.
    Free,
    /// `renew.lua`.
    Extend,
    Acquire,
    /// An acquire by a ticket that cannot be in the queue yet.
    Arrive,
    /// An acquire on one server of a quorum.
    Vote,
    Release,
    Renew,
    /// The first half of a `Renew`, which touches only the set of holders.
    RenewHolder,
    /// The second half, which touches only the lock.
    RenewMarker,
    Fence,
    Status,
    Evict,
}

impl Verb {
    /// The name of the operation in `lock.lua`. A fast path has that of the one that it stands for.
    pub(crate) fn lua_name(self) -> &'static str {
        match self {
            Self::Take | Self::Acquire => "acquire",
            Self::Arrive => "enqueue",
            Self::Vote => "vote",
            Self::Free | Self::Release => "release",
            Self::Extend | Self::Renew => "renew",
            Self::RenewHolder => "renew_holder",
            Self::RenewMarker => "renew_marker",
            Self::Fence => "fence",
            Self::Status => "status",
            Self::Evict => "force_release",
        }
    }
}

/// A place in a lock's queue.
pub(crate) struct Entry {
    pub(crate) member: Vec<u8>,
    /// A channel in the lock's slot, where the connection's own will not do.
    pub(crate) shard_channel: Option<Arc<[u8]>>,
}

pub(crate) struct Op {
    pub(crate) verb: Verb,
    pub(crate) subject: Arc<Subject>,
    /// Milliseconds, or for a fence the least number to give.
    pub(crate) number: u64,
    pub(crate) entry: Option<Arc<Entry>>,
}

/// Rounded up, since an expiry must not come before the one that the holder counts on.
pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000) as u64
}

impl Op {
    pub(crate) fn new(verb: Verb, subject: &Arc<Subject>, number: u64) -> Self {
        let op = Self {
            verb,
            subject: subject.clone(),
            number,
            entry: None,
        };
        if op.is_acquire() {
            subject.unanswered.fetch_add(1, Ordering::SeqCst);
        }
        op
    }

    pub(crate) fn with_entry(mut self, entry: Option<Arc<Entry>>) -> Self {
        self.entry = entry;
        self
    }

    pub(crate) fn is_acquire(&self) -> bool {
        matches!(
            self.verb,
            Verb::Take | Verb::Acquire | Verb::Arrive | Verb::Vote
        )
    }

    /// What must be subscribed to before this runs.
    pub(crate) fn listens_on(&self) -> Option<&Arc<[u8]>> {
        self.entry
            .as_ref()
            .filter(|_| self.is_acquire())?
            .shard_channel
            .as_ref()
    }

    pub(crate) fn mark_written(&self) {
        self.subject.written.store(true, Ordering::SeqCst);
    }

    /// It has run, or never will.
    pub(crate) fn settle(&self) {
        if self.is_acquire() {
            self.subject.unanswered.fetch_sub(1, Ordering::SeqCst);
        }
    }

    /// Whether the lock is the first key that it names.
    pub(crate) fn names_lock(&self) -> bool {
        self.verb != Verb::RenewHolder
    }

    /// The other keys that it names.
    pub(crate) fn helpers(&self) -> &'static [Helper] {
        match self.verb {
            Verb::Take | Verb::Free | Verb::Extend | Verb::RenewMarker => &[],
            Verb::Renew | Verb::RenewHolder => &[Helper::Holders],
            Verb::Vote => &[Helper::Holders, Helper::Wish],
            Verb::Fence => &[Helper::Holders, Helper::Fence],
            _ => &[Helper::Holders, Helper::Queue],
        }
    }
}
