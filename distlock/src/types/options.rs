//! The options of a lock, and their limits.

use std::time::Duration;

use super::error::{Error, Result};

/// The margin for clock drift and one round trip would use up a shorter lease.
pub(crate) const MIN_TTL: Duration = Duration::from_millis(10);
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Exclusive,
    Shared,
    Permits(u32),
}

impl Mode {
    /// Fails with `Unsupported` unless the mode is exclusive. `store` is named in the error.
    pub(crate) fn require_exclusive(self, store: &str) -> Result<()> {
        match self {
            Self::Exclusive => Ok(()),
            Self::Shared => Err(Error::unsupported("shared", store)),
            Self::Permits(_) => Err(Error::unsupported("permits", store)),
        }
    }

    /// How the lease table, etcd and ZooKeeper write this mode. It is part of their stored formats.
    #[cfg(any(
        feature = "etcd",
        feature = "mysql",
        feature = "postgres",
        feature = "zookeeper"
    ))]
    pub(crate) fn stored_name(self) -> String {
        match self {
            Self::Exclusive => "x".to_owned(),
            Self::Shared => "s".to_owned(),
            Self::Permits(permits) => format!("p{permits}"),
        }
    }

    /// How many holders of this mode the lock admits at once.
    pub(crate) fn capacity(self) -> usize {
        match self {
            Self::Exclusive => 1,
            Self::Shared => usize::MAX,
            Self::Permits(permits) => permits as usize,
        }
    }
}

/// The options that decide what the store does. `wait` and `on_lost` concern only the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LockOptions {
    pub(crate) mode: Mode,
    pub(crate) ttl: Duration,
    pub(crate) max_hold: Option<Duration>,
    /// Is zero if there is no minimum.
    pub(crate) min_hold: Duration,
}

impl LockOptions {
    /// Whether a lease with these options may be handed off between the tasks of one process.
    pub(crate) fn allows_local_handoff(&self) -> bool {
        self.mode == Mode::Exclusive && !self.has_hold_limit()
    }

    /// Checks the limits, and shortens `ttl` so that the key does not outlive `max_hold`.
    pub(crate) fn checked(mut self) -> Result<Self> {
        check_duration("ttl", self.ttl, MIN_TTL)?;
        check_duration("min_hold", self.min_hold, Duration::ZERO)?;
        if let Some(max_hold) = self.max_hold {
            check_duration("max_hold", max_hold, MIN_TTL)?;
            if self.min_hold > max_hold {
                return Err(Error::invalid(format!(
                    "min_hold ({:?}) is longer than max_hold ({max_hold:?})",
                    self.min_hold
                )));
            }
            self.ttl = self.ttl.min(max_hold);
        }
        if self.mode == Mode::Permits(0) {
            return Err(Error::invalid("permits is 0; it must be at least 1"));
        }
        Ok(self)
    }

    /// Whether `max_hold` or `min_hold` is set. Both count from the call's own grant, so such a call
    /// cannot use a lease that began for someone else.
    pub(crate) fn has_hold_limit(&self) -> bool {
        self.max_hold.is_some() || !self.min_hold.is_zero()
    }

    /// The expiry to acquire the key with. It covers `min_hold`, in case the process dies.
    pub(crate) fn initial_expiry(&self) -> Duration {
        self.ttl.max(self.min_hold)
    }
}

pub(crate) fn check_duration(name: &str, value: Duration, minimum: Duration) -> Result<()> {
    if value < minimum {
        return Err(Error::invalid(format!(
            "{name} is {value:?}; it must be at least {minimum:?}"
        )));
    }
    if value > MAX_DURATION {
        return Err(Error::invalid(format!(
            "{name} is {value:?}; the limit is 365 days"
        )));
    }
    Ok(())
}

/// Checks a wait. `Duration::MAX` means that it has no limit, and gives `None`.
pub(crate) fn check_wait(name: &str, wait: Duration) -> Result<Option<Duration>> {
    match wait {
        Duration::MAX => Ok(None),
        _ => check_duration(name, wait, Duration::ZERO).map(|()| Some(wait)),
    }
}

/// How long before its end a holder treats a lease as lost. It is one percent for clocks that run at
/// different rates, and 2 ms for the resolution of timers.
pub(crate) fn drift_margin(lease: Duration) -> Duration {
    lease / 100 + Duration::from_millis(2)
}
