//! What a caller asks of a lock, and the limits on that.

use std::time::Duration;

use super::error::{Error, Result};

/// A shorter lease would be spent by the margin for drift and one round trip.
pub(crate) const MIN_TTL: Duration = Duration::from_millis(10);
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Exclusive,
    Shared,
    Permits(u32),
}

impl Mode {
    /// For a store that has no other mode.
    pub(crate) fn require_exclusive(self, store: &str) -> Result<()> {
        match self {
            Self::Exclusive => Ok(()),
            Self::Shared => Err(Error::unsupported("shared", store)),
            Self::Permits(_) => Err(Error::unsupported("permits", store)),
        }
    }

    /// How many holders of this same mode fit at once.
    pub(crate) fn capacity(self) -> usize {
        match self {
            Self::Exclusive => 1,
            Self::Shared => usize::MAX,
            Self::Permits(permits) => permits as usize,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LockOptions {
    pub(crate) mode: Mode,
    pub(crate) ttl: Duration,
    pub(crate) max_hold: Option<Duration>,
    /// Zero for none.
    pub(crate) min_hold: Duration,
}

impl LockOptions {
    /// Exclusive, with no limit on the hold.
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

    /// Whether the hold is measured from its own grant, so that no borrowed or partial one serves.
    pub(crate) fn has_hold_limit(&self) -> bool {
        self.max_hold.is_some() || !self.min_hold.is_zero()
    }

    /// The key's first expiry, which lets `min_hold` outlast the process.
    pub(crate) fn initial_expiry(&self) -> Duration {
        self.ttl.max(self.min_hold)
    }
}

pub(crate) fn check_duration(name: &str, value: Duration, least: Duration) -> Result<()> {
    if value < least {
        return Err(Error::invalid(format!(
            "{name} is {value:?}; it must be at least {least:?}"
        )));
    }
    if value > MAX_DURATION {
        return Err(Error::invalid(format!(
            "{name} is {value:?}; the limit is 365 days"
        )));
    }
    Ok(())
}
