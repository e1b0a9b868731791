//! What the workers ask for: the kinds of lock, their keys, and how long each is held.

use std::time::Duration;

use clap::ValueEnum;
use distlock::{ErrorKind, LockRequest, Locker};
use fastrand::Rng;

/// Short, so that a fault of a second or two outlasts a lease.
pub const TTL: Duration = Duration::from_secs(1);
pub const WORKERS: usize = 3;
pub const PERMITS: usize = 3;
/// The `wait` of a call that is no longer polled.
pub const UNPOLLED_WAIT: Duration = Duration::from_millis(1200);
const MIN_HOLD: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kind {
    /// Exclusive and brief, on keys that everyone wants.
    Hot,
    /// Exclusive and brief, on enough keys to reach every shard.
    Spread,
    /// Exclusive and brief, from so many tasks that their requests travel in groups. They soon
    /// give up on a key, so a stuck one does not stop them.
    Crowd,
    /// Exclusive, and mostly held through several renewals.
    Long,
    Reader,
    /// Exclusive, on the readers' key.
    Writer,
    Permit,
    /// Two accounts in any order, and now and then one of `Spread`'s keys too.
    Several,
    /// Tried once, with `min_hold`.
    Job,
}

impl Kind {
    /// The kinds that this store does not refuse as `Unsupported`.
    pub async fn supported_by(locker: &Locker) -> Vec<Self> {
        let mut kinds = Vec::new();
        for &kind in Self::value_variants() {
            let keys = [format!("probe:{kind:?}:0"), format!("probe:{kind:?}:1")];
            let keys = &keys[..if kind == Self::Several { 2 } else { 1 }];
            let probe = kind.request(locker, keys).run(|_| async {}).await;
            if !probe.is_err_and(|error| error.kind() == ErrorKind::Unsupported) {
                kinds.push(kind);
            }
        }
        kinds
    }

    /// In each worker; no fewer than its keys, where a task keeps to one.
    pub(crate) fn tasks(self, crowd: usize) -> usize {
        match self {
            Self::Crowd => crowd,
            Self::Spread => 8,
            Self::Hot | Self::Long => 4,
            Self::Reader | Self::Permit => 2,
            Self::Writer | Self::Several | Self::Job => 1,
        }
    }

    pub(crate) fn keys(self) -> Vec<String> {
        let (family, count) = match self {
            Self::Hot => ("hot", 2),
            Self::Spread => ("item", 8),
            Self::Several => ("acct", 3),
            Self::Crowd => ("seat", 2048),
            Self::Long => ("slow", 4),
            Self::Reader | Self::Writer => ("table", 1),
            Self::Permit => ("pool", 1),
            Self::Job => ("job", 1),
        };
        (0..count).map(|n| format!("{family}:{n}")).collect()
    }

    /// Most tasks keep to one key, so that a key which nobody holds is stuck, and not just unlucky.
    pub(crate) fn pick(self, task: usize, keys: &[String], rng: &mut Rng) -> Vec<String> {
        match self {
            Self::Crowd => vec![keys[rng.usize(..keys.len())].clone()],
            Self::Several => {
                let mut keys = keys.to_vec();
                rng.shuffle(&mut keys);
                keys.truncate(2);
                keys.extend(rng.choice(Self::Spread.keys()).filter(|_| rng.u8(..4) == 0));
                keys
            }
            _ => vec![keys[task % keys.len()].clone()],
        }
    }

    /// Not every body does, since a fence also tells the holder of a loss, and so hides overlaps.
    pub(crate) fn fences(self, rng: &mut Rng) -> bool {
        match self {
            Self::Long => true,
            Self::Crowd => rng.u8(..8) == 0,
            _ => rng.bool(),
        }
    }

    pub(crate) fn is_exclusive(self) -> bool {
        !matches!(self, Self::Reader | Self::Permit)
    }

    pub(crate) fn min_hold(self) -> Duration {
        if self == Self::Job {
            MIN_HOLD
        } else {
            Duration::ZERO
        }
    }

    /// How long a body keeps the lock beyond its work.
    pub(crate) fn linger(self, rng: &mut Rng) -> Duration {
        match self {
            Self::Long => TTL.mul_f64(0.2 + 2.0 * rng.f64()),
            Self::Reader if rng.u8(..6) == 0 => TTL.mul_f64(1.5 * rng.f64()),
            Self::Permit if rng.bool() => TTL.mul_f64(1.5 * rng.f64()),
            Self::Reader | Self::Permit => Duration::from_millis(rng.u64(1..8)),
            _ => Duration::ZERO,
        }
    }

    pub(crate) fn wait(self) -> Duration {
        match self {
            Self::Job => Duration::ZERO,
            Self::Crowd => TTL / 50,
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
