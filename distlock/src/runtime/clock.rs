use std::num::NonZeroU64;
use std::ops::{Add, Sub};
use std::sync::LazyLock;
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
    pub(crate) fn now(self) -> CompactInstant {
        match self {
            Self::Monotonic => Instant::now().into(),
            Self::Tokio => tokio::time::Instant::now().into_std().into(),
        }
    }
}

/// The time since 1970, for what is stored. No lease depends on it.
pub(crate) fn wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// An [`Instant`] in half the space, for what is kept about each held lock.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CompactInstant(NonZeroU64);

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// Stands for `EPOCH`, with room before it for a paused clock that is behind.
const ORIGIN: CompactInstant = CompactInstant(NonZeroU64::new(1 << 62).unwrap());

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl CompactInstant {
    /// The last multiple of `beat`, which is the same for all who ask.
    pub(crate) fn floor(self, beat: Duration) -> Self {
        self - Duration::from_nanos(self.0.get().checked_rem(nanos(beat)).unwrap_or(0))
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

/// Zero if `earlier` is not.
impl Sub for CompactInstant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.get().saturating_sub(earlier.0.get()))
    }
}
