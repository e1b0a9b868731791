//! Clocks, and a compact form of an instant.

use std::num::NonZeroU64;
use std::ops::{Add, Sub};
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// The clock that a store's time is measured on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Clock {
    /// The system's monotonic clock. A server does not pause when tokio's clock does.
    Monotonic,
    /// Follows `tokio::time::pause`.
    Tokio,
}

impl Clock {
    pub(crate) fn now(self) -> CompactInstant {
        match self {
            Self::Monotonic => Instant::now().into(),
            Self::Tokio => tokio::time::Instant::now().into_std().into(),
        }
    }
}

/// The time since 1970. It is for values that are stored, and no deadline depends on it.
pub(crate) fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// An [`Instant`] in 8 bytes instead of 16, as a count of nanoseconds. Its arithmetic saturates.
///
/// With `Instant` in its place, a held lock would take about 70 bytes more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CompactInstant(NonZeroU64);

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// The value that stands for `EPOCH`. It is large, because a paused tokio clock can be earlier.
const ORIGIN: CompactInstant = CompactInstant(NonZeroU64::new(1 << 62).unwrap());

/// The earlier of two times, where `None` means never.
pub(crate) fn earliest(
    a: Option<CompactInstant>,
    b: Option<CompactInstant>,
) -> Option<CompactInstant> {
    a.into_iter().chain(b).min()
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl CompactInstant {
    /// Rounds down to a multiple of `interval`, so that nearby instants become equal.
    pub(crate) fn floor(self, interval: Duration) -> Self {
        self - Duration::from_nanos(self.0.get().checked_rem(nanos(interval)).unwrap_or(0))
    }
}

impl From<Instant> for CompactInstant {
    fn from(instant: Instant) -> Self {
        match instant.checked_duration_since(*EPOCH) {
            Some(after) => ORIGIN + after,
            None => ORIGIN - (*EPOCH - instant),
        }
    }
}

impl From<CompactInstant> for Instant {
    fn from(moment: CompactInstant) -> Self {
        *EPOCH + (moment - ORIGIN) - (ORIGIN - moment)
    }
}

impl From<CompactInstant> for tokio::time::Instant {
    fn from(moment: CompactInstant) -> Self {
        Instant::from(moment).into()
    }
}

impl Add<Duration> for CompactInstant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for CompactInstant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(
            NonZeroU64::new(self.0.get().saturating_sub(nanos(duration)))
                .unwrap_or(NonZeroU64::MIN),
        )
    }
}

/// The result is zero if `earlier` is in fact later.
impl Sub for CompactInstant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.get().saturating_sub(earlier.0.get()))
    }
}
