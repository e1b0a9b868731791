//! The state that a `Locker`, its clones and its locks share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::OwnedGrant;
use super::attempt::AcquireAttempt;
use super::drain::Drain;
use super::queue::WaitQueues;
use super::repeat_callers::RepeatCallers;
use crate::backend::{Backend, Capabilities};
use crate::runtime::clock::CompactInstant;
use crate::runtime::thread;
use crate::runtime::timeout::timeout_at;
use crate::runtime::timer::{Timer, TimerCallback};
use crate::runtime::wait_group::WaitGroup;
use crate::types::error::{Error, Result};

/// How many releases the background thread sends at a time. Without a limit, the releases of many
/// guards that are dropped together would time out behind each other and delay the renewals.
const MAX_BACKGROUND_RELEASES: usize = 512;

/// The durations that `LockerBuilder` sets.
#[derive(Clone, Copy)]
pub(crate) struct LockerSettings {
    /// The `ttl` of a request that names none.
    pub(crate) ttl: Duration,
    /// The `wait` of a request that names none. `Duration::MAX` means no limit.
    pub(crate) wait: Duration,
    /// How long an outage may last before the waiters give up. `Duration::MAX` means no limit.
    pub(crate) outage_wait: Duration,
    pub(crate) request_timeout: Duration,
    /// For how long after a grant its lease may be handed off between the tasks of this process.
    pub(crate) local_handoff: Duration,
    /// Whether a call waits for the reply to its release.
    pub(crate) await_release: bool,
}

/// Each field is either constant or synchronizes itself, so there is no mutex around the whole.
pub(crate) struct LockerState {
    pub(crate) backend: Box<dyn Backend>,
    pub(crate) settings: LockerSettings,
    /// The runtime of the background thread.
    pub(crate) background: &'static Handle,
    pub(super) capabilities: Capabilities,
    pub(super) queues: Arc<WaitQueues<OwnedGrant, AcquireAttempt>>,
    pub(super) repeat_callers: RepeatCallers,
    /// Counts the timers of kept turns, each of which may still begin a release.
    pub(super) kept_turns: WaitGroup,
    /// Counts the releases that have begun and not ended, which a shutdown and a drain wait for.
    pub(super) releases: WaitGroup,
    /// Limits the first tries of background releases.
    pub(super) first_release_permits: Semaphore,
    /// Limits their later tries. It is separate, so that the retries for a shard that is down do
    /// not delay the releases for the other shards.
    pub(super) retry_release_permits: Semaphore,
    /// Only spreads the renewals over time, so it needs no ordering.
    pub(super) renewals_in_flight: AtomicUsize,
    pub(crate) drain: Drain,
    is_shut_down: AtomicBool,
    /// Whether the store has been pinged. It only avoids a second ping, so it needs no ordering.
    is_pinged: AtomicBool,
}

impl LockerState {
    /// Fails only if the background thread cannot be started.
    pub(crate) fn new(backend: Box<dyn Backend>, settings: LockerSettings) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            capabilities: backend.capabilities(),
            backend,
            settings,
            background: thread::runtime()?,
            queues: WaitQueues::new(),
            repeat_callers: RepeatCallers::new(),
            kept_turns: WaitGroup::default(),
            releases: WaitGroup::default(),
            first_release_permits: Semaphore::new(MAX_BACKGROUND_RELEASES),
            retry_release_permits: Semaphore::new(MAX_BACKGROUND_RELEASES),
            renewals_in_flight: AtomicUsize::new(0),
            drain: Drain::default(),
            is_shut_down: AtomicBool::new(false),
            is_pinged: AtomicBool::new(false),
        }))
    }

    /// Checks that the store answers. This must run on the background thread, where it also opens the
    /// connection that renewals will use. A store may also warn here about its settings.
    pub(crate) async fn ping(self: Arc<Self>) -> Result<()> {
        self.is_pinged.store(true, Ordering::Relaxed);
        self.backend.ping().await
    }

    /// Starts a [`ping`](Self::ping) if there has been none, as after `connect_lazy`.
    pub(super) fn ensure_pinged(self: &Arc<Self>) {
        if !self.is_pinged.load(Ordering::Relaxed)
            && !self.is_pinged.swap(true, Ordering::Relaxed)
            && !self.capabilities.is_serverless
        {
            self.background.spawn(self.clone().ping());
        }
    }

    /// The time on the clock that the store's leases are measured on.
    pub(crate) fn now(&self) -> CompactInstant {
        self.capabilities.clock.now()
    }

    /// Runs `callback` when [`now`](Self::now) reaches `at`.
    pub(crate) fn set_timer(&self, at: CompactInstant, callback: Arc<dyn TimerCallback>) -> Timer {
        Timer::set(self.capabilities.clock, self.background, at, callback)
    }

    /// Applies the request timeout to `request`, which must not have been polled yet.
    pub(crate) fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T>> + Unpin,
    ) -> impl Future<Output = Result<T>> + Unpin {
        let deadline = tokio::time::Instant::now() + self.settings.request_timeout;
        timeout_at(Some(deadline), request)
            .defer_timer(self.capabilities.wakes_before_timeout)
            .map(|reply| reply.unwrap_or_else(|| Err(self.timed_out())))
    }

    pub(crate) fn allows_poll_in_waker(&self) -> bool {
        self.capabilities.allows_poll_in_waker
    }

    pub(super) fn timed_out(&self) -> Error {
        Error::timed_out("the server", self.settings.request_timeout)
    }

    /// How many tasks of this `Locker` wait for `key`.
    pub(crate) fn waiter_count(&self, key: &str) -> usize {
        self.queues.waiter_count(key)
    }

    pub(crate) fn is_shut_down(&self) -> bool {
        self.is_shut_down.load(Ordering::SeqCst)
    }

    /// Refuses new locks and waits for the releases. It returns false if it gave up on some.
    pub(crate) async fn shut_down(&self) -> bool {
        self.is_shut_down.store(true, Ordering::SeqCst);
        self.kept_turns.until_empty().await;
        self.releases.wait(self.shutdown_timeout()).await
    }

    /// How long a shutdown or the exit of the process waits while no release succeeds.
    pub(crate) fn shutdown_timeout(&self) -> Duration {
        self.settings.request_timeout * 2
    }

    /// Whether no task waits, holds or releases.
    #[cfg(test)]
    pub(crate) fn is_idle(&self) -> bool {
        let counts = [&self.drain.calls, &self.drain.grants, &self.releases];
        self.queues.is_empty() && counts.iter().all(|count| count.unfinished() == 0)
    }
}
