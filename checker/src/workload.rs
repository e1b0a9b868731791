//! The workload: the kinds of lock that the workers acquire, their keys, how long each is held, and
//! the calls that acquire them.

use std::ops::RangeInclusive;
use std::time::Duration;

use clap::ValueEnum;
use distlock::{ErrorKind, LockRequest, Locker};
use fastrand::Rng;

use crate::newer_api;

/// The `ttl` of every lock. It is short, so that a fault of a second or two outlasts a lease.
pub const TTL: Duration = Duration::from_secs(1);

/// The number of worker processes.
pub const WORKERS: usize = 3;

/// The number of permits of the semaphore.
pub const PERMITS: usize = 3;

/// The `wait` of an acquire that is no longer polled.
pub const UNPOLLED_WAIT: Duration = Duration::from_millis(1200);

/// The number of calls in one burst. It is chosen at random, so a burst can end at any point of a turn.
pub const BURST_CALLS: RangeInclusive<usize> = 4..=24;

const MIN_HOLD: Duration = Duration::from_millis(300);

/// How a body gets its lock and gives it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Call {
    /// The task awaits a guard, and then releases it or drops it.
    Guard,
    /// The body is passed to `run`, as the attribute does.
    Run,
    /// The body is detached. Its caller is often dropped while it runs.
    Detached,
    /// The call returns a guard from `lease.keep()`, and the body runs after that.
    Kept,
    /// The body runs on another thread, with `run_blocking`.
    Blocking,
}

impl Call {
    pub(crate) fn pick(rng: &mut Rng) -> Self {
        match rng.u8(..8) {
            0 | 1 if newer_api::IS_AVAILABLE => Self::Detached,
            2 if newer_api::IS_AVAILABLE => Self::Kept,
            3 | 4 if newer_api::IS_AVAILABLE => Self::Blocking,
            0 | 3 | 5 => Self::Run,
            _ => Self::Guard,
        }
    }
}

/// A way of using a lock. Each task of a worker keeps to one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    /// A brief exclusive lock on one of two keys that many tasks want.
    Contended,
    /// A brief exclusive lock on one of enough keys to reach every shard of a cluster.
    EveryShard,
    /// A brief exclusive lock from so many tasks that their requests are batched. These tasks wait
    /// only briefly, so a stuck key does not stop them.
    Bulk,
    /// Very brief exclusive locks on one key, with no pause between them. Each worker has one such task.
    Burst,
    /// An exclusive lock that is usually held through several renewals.
    LongHeld,
    /// A shared lock.
    Reader,
    /// An exclusive lock on the readers' key.
    Writer,
    /// One permit of a semaphore.
    Permit,
    /// Two to five of five keys in a random order, and sometimes one of `EveryShard`'s keys too.
    MultiKey,
    /// An exclusive lock with `min_hold`, which is tried without waiting.
    MinHold,
}

impl Kind {
    /// Tries each kind once, and returns those that do not fail as `Unsupported`.
    pub async fn supported_by(locker: &Locker) -> Vec<Self> {
        let mut kinds = Vec::new();
        for &kind in Self::value_variants() {
            let keys = [format!("probe:{kind:?}:0"), format!("probe:{kind:?}:1")];
            let keys = &keys[..if kind == Self::MultiKey { 2 } else { 1 }];
            let probe = kind.request(locker, keys).run(|_| async {}).await;
            if !probe.is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
                kinds.push(kind);
            }
        }
        kinds
    }

    /// The number of tasks of this kind in each worker. Where each task keeps to one key, there are
    /// at least as many tasks as keys.
    pub(crate) fn tasks(self, extra_tasks: usize) -> usize {
        match self {
            Self::Bulk => extra_tasks,
            Self::EveryShard => 8,
            Self::Contended | Self::LongHeld => 4,
            // distlock sends simultaneous requests only when three or more of these wait in one process.
            Self::Reader | Self::Permit => 5,
            Self::Burst | Self::Writer | Self::MultiKey | Self::MinHold => 1,
        }
    }

    pub(crate) fn keys(self) -> Vec<String> {
        let (prefix, count) = match self {
            Self::Contended => ("hot", 2),
            Self::EveryShard => ("item", 8),
            Self::MultiKey => ("acct", 5),
            Self::Burst => ("turn", 1),
            Self::Bulk => ("bulk", 2048),
            Self::LongHeld => ("slow", 4),
            Self::Reader | Self::Writer => ("table", 1),
            Self::Permit => ("pool", 1),
            Self::MinHold => ("job", 1),
        };
        (0..count).map(|n| format!("{prefix}:{n}")).collect()
    }

    /// Chooses the keys for one acquire. Most tasks always use the same key, so that a key which
    /// nobody holds for a while must be stuck and cannot merely have been passed over.
    pub(crate) fn pick_keys(self, task: usize, keys: &[String], rng: &mut Rng) -> Vec<String> {
        match self {
            Self::Bulk => vec![keys[rng.usize(..keys.len())].clone()],
            Self::MultiKey => {
                let mut keys = keys.to_vec();
                rng.shuffle(&mut keys);
                keys.truncate(rng.usize(2..=keys.len()));
                keys.extend(
                    rng.choice(Self::EveryShard.keys())
                        .filter(|_| rng.u8(..4) == 0),
                );
                keys
            }
            _ => vec![keys[task % keys.len()].clone()],
        }
    }

    /// Decides whether a body requests a fencing number and updates the register. Not all do,
    /// because that request also tells a holder that it has lost the lock, which hides overlaps.
    pub(crate) fn uses_fence(self, rng: &mut Rng) -> bool {
        match self {
            Self::LongHeld => true,
            Self::Bulk | Self::Burst => rng.u8(..8) == 0,
            _ => rng.bool(),
        }
    }

    pub(crate) fn is_exclusive(self) -> bool {
        !matches!(self, Self::Reader | Self::Permit)
    }

    pub(crate) fn min_hold(self) -> Duration {
        if self == Self::MinHold {
            MIN_HOLD
        } else {
            Duration::ZERO
        }
    }

    /// Chooses how long a body keeps the lock after it has read the register.
    pub(crate) fn hold_time(self, rng: &mut Rng) -> Duration {
        match self {
            Self::LongHeld => TTL.mul_f64(0.2 + 2.0 * rng.f64()),
            Self::Reader if rng.u8(..15) == 0 => TTL.mul_f64(1.5 * rng.f64()),
            Self::Permit if rng.bool() => TTL.mul_f64(1.5 * rng.f64()),
            Self::Reader | Self::Permit => Duration::from_millis(rng.u64(1..8)),
            // Without this, a request would seldom find some of its keys free and others held.
            Self::MultiKey if rng.u8(..4) == 0 => Duration::from_millis(rng.u64(..200)),
            _ => Duration::ZERO,
        }
    }

    pub(crate) fn wait(self) -> Duration {
        match self {
            Self::MinHold => Duration::ZERO,
            Self::Bulk => TTL / 50,
            _ => TTL * 2,
        }
    }

    pub(crate) fn request(self, locker: &Locker, keys: &[String]) -> LockRequest {
        let request = locker.lock_all(keys).ttl(TTL).wait(self.wait());
        match self {
            Self::Reader => request.shared(),
            Self::Permit => request.permits(PERMITS),
            _ => request.min_hold(self.min_hold()),
        }
    }
}
