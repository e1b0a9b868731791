//! The signals that `distlock run` handles, and what each means for the job.
//!
//! Signals are caught in three stages, because catching one also changes what child processes
//! inherit. A child inherits an ignored signal as ignored, but a caught one with its default
//! action.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::{SigSet, Signal, raise};

/// The signal that a process sends itself to learn that it has received all earlier stop signals.
///
/// A stop signal may reach the command and `distlock run` together, and the command may trap it and
/// exit before `distlock run` has received its own copy. That must not look like a normal exit. So
/// `distlock run` and the watchdog each send themselves this signal when they learn of the exit.
/// The kernel delivers pending signals lowest number first, so any pending stop signal arrives
/// before it.
///
/// On macOS this does not cover `USR1` and `USR2`, which have the highest numbers there.
pub(super) const BARRIER: Signal = Signal::SIGVTALRM;

/// These cancel the wait for the lock.
pub(super) const CAUGHT_FROM_START: [Signal; 2] = [Signal::SIGINT, Signal::SIGTERM];

/// These are caught once the lock is held but before the watchdog starts, so that the watchdog and
/// the command start with the default action for each.
pub(super) const CAUGHT_BEFORE_WATCHDOG: [Signal; 6] = [
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGWINCH,
    Signal::SIGCONT,
    Signal::SIGTSTP,
];

/// These are caught only after the watchdog has started, so that under nohup(1) the command still
/// inherits `HUP` as ignored.
pub(super) const CAUGHT_AFTER_WATCHDOG: [Signal; 2] = [Signal::SIGHUP, BARRIER];

/// These ask the whole job to stop, so they also go to descendants in other process groups.
pub(super) const SENT_TO_DESCENDANTS: [Signal; 4] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
];

/// The signals of all three stages. `distlock run` blocks them, and one thread waits for them.
pub(super) fn blocked() -> impl Iterator<Item = Signal> {
    CAUGHT_FROM_START
        .into_iter()
        .chain(CAUGHT_BEFORE_WATCHDOG)
        .chain(CAUGHT_AFTER_WATCHDOG)
}

/// The stop signals, whose default action terminates a process. After one of them a shell may exit
/// before its children do, so the lock is held until the whole job has ended.
///
/// `HUP` is not a stop signal if the command inherits it as ignored. The command never inherits any
/// of the others as ignored.
pub(super) fn stop_signals(ignores_hangup: bool) -> impl Iterator<Item = Signal> {
    SENT_TO_DESCENDANTS
        .into_iter()
        .chain([Signal::SIGUSR1, Signal::SIGUSR2])
        .filter(move |&signal| !(ignores_hangup && signal == Signal::SIGHUP))
}

/// Unblocks `signal` and raises it, so that it has its action on this process. If the process
/// survives, the signal is blocked again.
pub(super) fn raise_unblocked(signal: Signal) {
    let set = SigSet::from(signal);
    let _ = set.thread_unblock().and_then(|()| raise(signal));
    let _ = set.thread_block();
}

/// Whether it was `SIGKILL` that ended a process.
pub(super) fn is_sigkill(status: ExitStatus) -> bool {
    status.signal() == Some(Signal::SIGKILL as i32)
}
