//! Delays the exit of the process until the releases on the background thread have finished.
//!
//! Returning from `main` drops the runtime, its tasks and their guards, and then ends the process
//! at once. So each background release holds an [`ExitDelay`], and a hook that the C library runs at
//! exit waits until none is left. It gives up when no release has succeeded for a while.
//!
//! The hook releases nothing itself. A lock that is still held may have a body that still runs on
//! another thread, so it is left to expire.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Once};
use std::time::{Duration, Instant};

use super::thread;

// The state is only atomics, because the hook runs after its thread's local values have been dropped,
// and a mutex or a channel may need those.

/// How many values of [`ExitDelay`] exist.
static DELAYS: AtomicUsize = AtomicUsize::new(0);
/// When the hook stops waiting, in milliseconds from `EPOCH`.
static DEADLINE: AtomicU64 = AtomicU64::new(0);
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The process that installed the hook. A forked child inherits the hook and the count but not the
/// background thread, so it must not wait.
static HOOK_PID: AtomicU32 = AtomicU32::new(0);

/// Delays the exit until it is dropped, or until the deadline passes.
pub(crate) struct ExitDelay {
    timeout: Duration,
}

impl ExitDelay {
    /// Makes the exit wait for up to `timeout` from now.
    ///
    /// During the exit it returns `None` on the user's threads. One that goes on acquiring and
    /// releasing locks could otherwise delay the exit for ever.
    pub(crate) fn begin(timeout: Duration) -> Option<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            HOOK_PID.store(std::process::id(), SeqCst);
            shutdown_hooks::add_shutdown_hook(wait_for_delays);
        });
        let is_exiting = IS_EXITING.load(SeqCst);
        if is_exiting && !thread::is_current() {
            return None;
        }
        DELAYS.fetch_add(1, SeqCst);
        let delay = Self { timeout };
        // During the exit only a reply moves the deadline. Otherwise a series of requests to a dead
        // server could delay the exit for ever.
        if !is_exiting {
            delay.note_progress();
        }
        Some(delay)
    }

    /// Moves the deadline to `timeout` from now, because a reply shows that the store is answering.
    pub(crate) fn note_progress(&self) {
        DEADLINE.fetch_max(millis_from_epoch(self.timeout), SeqCst);
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        DELAYS.fetch_sub(1, SeqCst);
    }
}

fn millis_from_epoch(ahead: Duration) -> u64 {
    (EPOCH.elapsed() + ahead).as_millis() as u64
}

extern "C" fn wait_for_delays() {
    IS_EXITING.store(true, SeqCst);
    while HOOK_PID.load(SeqCst) == std::process::id()
        && DELAYS.load(SeqCst) > 0
        && millis_from_epoch(Duration::ZERO) < DEADLINE.load(SeqCst)
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}
