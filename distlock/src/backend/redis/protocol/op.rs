//! One operation on one lock, and the owner on whose behalf it runs.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use super::keys::{AuxKey, KeySpace, slot};
use crate::types::options::Mode;

/// A key, together with the identity and the mode of one handle on it.
///
/// The handle shares this with each of its operations, so a connection can update it even after the
/// caller has gone. The key's name and the owner token are built only when they are sent.
pub(crate) struct LockOwner {
    pub(crate) keyspace: Arc<KeySpace>,
    pub(crate) key: Arc<str>,
    /// The part of the owner token that tells this handle from the others of its `Locker`.
    pub(crate) serial: u64,
    pub(crate) mode: Mode,
    /// Whether this is a permit under Redlock, whose index is in the serial.
    has_index: bool,
    /// The number of acquires that were submitted and may still run on the server.
    ///
    /// It is `SeqCst`, so that an acquire and a release that start together cannot both miss the
    /// other. `locks/in_flight.rs` explains that race, and what the count is for.
    acquires_in_flight: AtomicU32,
    /// Whether any operation has been encoded for a socket. The connection's task sets it, and
    /// nothing clears it.
    written: AtomicBool,
    /// Whether the late-acquire cleanup has sent a release, which may overtake the holder's own.
    pub(crate) cleanup_was_sent: AtomicBool,
    /// The time in the value of the last `SET`, which lets `release.lua` compare the whole value at
    /// once. It needs no ordering, because the script compares tokens if the values differ.
    pub(super) set_at_ms: AtomicU64,
}

impl LockOwner {
    pub(crate) fn new(
        keyspace: &Arc<KeySpace>,
        key: &Arc<str>,
        serial: u64,
        mode: Mode,
    ) -> Arc<Self> {
        Arc::new(Self::unshared(keyspace, key, serial, mode))
    }

    /// An owner on one server of a Redlock.
    pub(crate) fn for_redlock(
        keyspace: &Arc<KeySpace>,
        key: &Arc<str>,
        serial: u64,
        mode: Mode,
    ) -> Arc<Self> {
        Arc::new(Self {
            has_index: matches!(mode, Mode::Permits(_)),
            ..Self::unshared(keyspace, key, serial, mode)
        })
    }

    fn unshared(keyspace: &Arc<KeySpace>, key: &Arc<str>, serial: u64, mode: Mode) -> Self {
        Self {
            keyspace: keyspace.clone(),
            key: key.clone(),
            serial,
            mode,
            has_index: false,
            acquires_in_flight: AtomicU32::new(0),
            written: AtomicBool::new(false),
            cleanup_was_sent: AtomicBool::new(false),
            set_at_ms: AtomicU64::new(0),
        }
    }

    pub(crate) fn slot(&self) -> u16 {
        slot(&self.keyspace.lock(&self.key))
    }

    pub(crate) fn acquires_in_flight(&self) -> u32 {
        self.acquires_in_flight.load(Ordering::SeqCst)
    }

    /// Counts one more acquire as in flight. [`Op::new`] does this for an operation.
    pub(crate) fn acquire_started(&self) {
        self.acquires_in_flight.fetch_add(1, Ordering::SeqCst);
    }

    /// Stops counting one acquire. Call this only if it has run, or can never run.
    pub(crate) fn acquire_finished(&self) {
        self.acquires_in_flight.fetch_sub(1, Ordering::SeqCst);
    }

    pub(crate) fn was_written(&self) -> bool {
        self.written.load(Ordering::SeqCst)
    }

    /// The mode as `lock.lua` spells it.
    pub(crate) fn mode_name(&self) -> Cow<'static, str> {
        match self.mode {
            Mode::Exclusive => "x".into(),
            Mode::Shared => "s".into(),
            Mode::Permits(permits) if self.has_index => format!("i{permits}").into(),
            Mode::Permits(permits) => format!("p{permits}").into(),
        }
    }
}

/// What an operation does.
///
/// The first three are fast paths for an exclusive lock, and the rest are the verbs of `lock.lua`.
/// Using `SET NX PX` and `release.lua` instead of `lock.lua` for an uncontended lock nearly doubles
/// the throughput in the benchmark's workload of 256 tasks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OpKind {
    /// Acquires with `SET NX PX`.
    SetNx,
    /// Releases with `release.lua`, which leaves a lock alone if it has waiters.
    FastRelease,
    /// Renews with `renew.lua`.
    FastRenew,
    /// Acquires, confirms a hand-off, or keeps the owner's place in the wait queue.
    Acquire,
    /// An acquire by a handle that cannot be in the wait queue yet.
    Enqueue,
    /// An acquire that uses no queue, on one server of a Redlock or behind a proxy without pub/sub.
    Vote,
    /// Leaves the wait queue, and frees or hands off the lock if the owner holds it.
    Release,
    Renew,
    /// The first half of a `Renew` on a cluster. It touches only the set of holders.
    RenewHolder,
    /// The second half, which touches only the lock's own key.
    RenewMarker,
    Fence,
    Status,
    ForceRelease,
}

impl OpKind {
    /// The verb in `lock.lua`. For a fast path, it is the verb that the fast path replaces.
    pub(super) fn lua_name(self) -> &'static str {
        match self {
            Self::SetNx | Self::Acquire => "acquire",
            Self::Enqueue => "enqueue",
            Self::Vote => "vote",
            Self::FastRelease | Self::Release => "release",
            Self::FastRenew | Self::Renew => "renew",
            Self::RenewHolder => "renew_holder",
            Self::RenewMarker => "renew_marker",
            Self::Fence => "fence",
            Self::Status => "status",
            Self::ForceRelease => "force_release",
        }
    }
}

/// A handle's entry in a lock's wait queue on the server.
pub(crate) struct QueueEntry {
    /// The text that is stored in the queue.
    pub(crate) member: Vec<u8>,
    /// The sharded channel that `member` names, which is in the lock's slot. It is `None` if
    /// `member` names the connection's own channel.
    pub(crate) shard_channel: Option<Arc<[u8]>>,
}

/// One try of an operation. A request that is sent again gets a new `Op`.
pub(crate) struct Op {
    pub(crate) kind: OpKind,
    pub(crate) owner: Arc<LockOwner>,
    /// A duration in milliseconds, or for a fence the lowest number that it may return.
    pub(crate) argument: u64,
    pub(crate) entry: Option<Arc<QueueEntry>>,
}

/// Rounds up, because a key must not expire earlier than its holder expects.
pub(crate) fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000) as u64
}

impl Op {
    /// An acquire counts as in flight from now until [`Op::mark_finished`]. Dropping the operation
    /// does not end that, because it may have been written and may still run.
    pub(crate) fn new(kind: OpKind, owner: &Arc<LockOwner>, argument: u64) -> Self {
        let op = Self {
            kind,
            owner: owner.clone(),
            argument,
            entry: None,
        };
        if op.is_acquire() {
            owner.acquire_started();
        }
        op
    }

    pub(crate) fn with_entry(mut self, entry: Option<Arc<QueueEntry>>) -> Self {
        self.entry = entry;
        self
    }

    pub(crate) fn is_acquire(&self) -> bool {
        matches!(
            self.kind,
            OpKind::SetNx | OpKind::Acquire | OpKind::Enqueue | OpKind::Vote
        )
    }

    /// The channel that the connection must subscribe to before it writes this operation.
    pub(crate) fn channel_to_subscribe(&self) -> Option<&Arc<[u8]>> {
        self.entry
            .as_ref()
            .filter(|_| self.is_acquire())?
            .shard_channel
            .as_ref()
    }

    pub(super) fn mark_written(&self) {
        self.owner.written.store(true, Ordering::SeqCst);
    }

    /// Records that the operation has run, or can never run.
    pub(crate) fn mark_finished(&self) {
        if self.is_acquire() {
            self.owner.acquire_finished();
        }
    }

    /// Whether the lock's own key is among the operation's keys. If so, it is the first.
    pub(super) fn uses_lock_key(&self) -> bool {
        self.kind != OpKind::RenewHolder
    }

    /// The operation's other keys, in the order that `select_keys` in `lock.lua` expects.
    pub(super) fn aux_keys(&self) -> impl Iterator<Item = AuxKey> {
        let of_verb: &[AuxKey] = match self.kind {
            OpKind::SetNx | OpKind::FastRelease | OpKind::FastRenew | OpKind::RenewMarker => &[],
            OpKind::Renew | OpKind::RenewHolder => &[AuxKey::Holders],
            OpKind::Vote => &[AuxKey::Holders, AuxKey::Intent],
            OpKind::Fence => &[AuxKey::Holders, AuxKey::Fence],
            _ => &[AuxKey::Holders, AuxKey::Queue],
        };
        let indexes = self.owner.has_index.then_some(AuxKey::Indexes);
        of_verb.iter().copied().chain(indexes)
    }
}
