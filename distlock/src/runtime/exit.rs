//! Delays the exit of the process until the releases on the library's thread have been answered.
//!
//! Returning from `main` drops the runtime, its tasks and their guards, and then ends the process
//! at once. A hook that the C library runs at exit waits for the releases of those guards.
//!
//! The hook releases nothing itself. A lock that is still held may have a body that still runs on
//! another thread, so it is left to expire.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Once};
use std::time::{Duration, Instant};

use super::thread;

// Only atomics, because the hook runs after the thread's local values have been dropped.
static PENDING: AtomicUsize = AtomicUsize::new(0);
/// When the hook stops waiting, in milliseconds from `EPOCH`.
static DEADLINE: AtomicU64 = AtomicU64::new(0);
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// A forked child inherits the hook and the count, but not the thread that does the work.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// A request that the exit waits for, until this is dropped.
pub(crate) struct ExitDelay {
    patience: Duration,
}

impl ExitDelay {
    /// The exit waits for up to `patience` from now. `None` for a thread that goes on taking and
    /// releasing locks during the exit, which would otherwise never end.
    pub(crate) fn begin(patience: Duration) -> Option<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            OWNER.store(std::process::id(), SeqCst);
            shutdown_hooks::add_shutdown_hook(wait_for_pending);
        });
        let is_exiting = IS_EXITING.load(SeqCst);
        if is_exiting && !thread::is_current() {
            return None;
        }
        PENDING.fetch_add(1, SeqCst);
        let pending = Self { patience };
        // From then on only an answer puts the exit off, or requests that follow each other could.
        if !is_exiting {
            pending.note_progress();
        }
        Some(pending)
    }

    /// The store answers, so the other requests are worth waiting for a while longer.
    pub(crate) fn note_progress(&self) {
        DEADLINE.fetch_max(millis_from_epoch(self.patience), SeqCst);
    }
}

impl Drop for ExitDelay {
    fn drop(&mut self) {
        PENDING.fetch_sub(1, SeqCst);
    }
}

fn millis_from_epoch(ahead: Duration) -> u64 {
    (EPOCH.elapsed() + ahead).as_millis() as u64
}

extern "C" fn wait_for_pending() {
    IS_EXITING.store(true, SeqCst);
    while OWNER.load(SeqCst) == std::process::id()
        && PENDING.load(SeqCst) > 0
        && millis_from_epoch(Duration::ZERO) < DEADLINE.load(SeqCst)
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}
