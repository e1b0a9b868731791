use std::time::{Duration, Instant, SystemTime};

/// What a backend's leases are measured on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Clock {
    /// The system's monotonic clock. A server does not pause when tokio's clock does.
    Monotonic,
    /// Follows `tokio::time::pause`.
    Tokio,
}

impl Clock {
    pub(crate) fn now(self) -> Instant {
        match self {
            Self::Monotonic => Instant::now(),
            Self::Tokio => tokio::time::Instant::now().into_std(),
        }
    }
}

/// The time since 1970, for what is stored. No lease depends on it.
pub(crate) fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
