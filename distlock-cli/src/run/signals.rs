//! What the signals that `distlock run` passes on mean for the command.

use nix::sys::signal::{SigSet, Signal, raise};

/// `distlock` and the watchdog each send themselves this when the command has ended. Pending
/// signals are taken lowest first, so a stop signal that came earlier is seen before it.
/// On macOS that leaves out `USR1` and `USR2`, which have the highest numbers there.
pub const AFTER_EXIT: Signal = Signal::SIGVTALRM;

/// Those that end a wait.
pub const ENDING: [Signal; 2] = [Signal::SIGINT, Signal::SIGTERM];
pub const OTHERS: [Signal; 6] = [
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGWINCH,
    Signal::SIGCONT,
    Signal::SIGTSTP,
];
/// These are caught once the watchdog has started, so that the command inherits what `nohup` has set.
pub const LAST: [Signal; 2] = [Signal::SIGHUP, AFTER_EXIT];

/// These ask the whole job to stop, so they also go to descendants in other process groups.
pub const FOR_ALL: [Signal; 4] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
];

/// All that `distlock run` blocks and waits for.
pub fn taken() -> impl Iterator<Item = Signal> {
    ENDING.into_iter().chain(OTHERS).chain(LAST)
}

/// Lets a blocked signal have its action on this process.
pub fn raise_unblocked(signal: Signal) {
    let set = SigSet::from(signal);
    let _ = set.thread_unblock().and_then(|()| raise(signal));
    let _ = set.thread_block();
}

/// The stop signals, which end a process by default. After one, a shell may end before its workers.
/// `HUP` is not one if the command inherits it as ignored, which it does with none of the others.
pub fn stopping(ignores_hangup: bool) -> impl Iterator<Item = Signal> {
    FOR_ALL
        .into_iter()
        .chain([Signal::SIGUSR1, Signal::SIGUSR2])
        .filter(move |&signal| !(ignores_hangup && signal == Signal::SIGHUP))
}
