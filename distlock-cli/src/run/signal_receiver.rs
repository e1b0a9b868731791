//! Delivers the signals of `distlock run` to its main task, in order.
//!
//! # Algorithm
//!
//! Every thread blocks the signals of [`signals::blocked`], and one thread receives them with
//! `sigwait`. If [`SignalReceiver::catch`] has been called for a signal, that thread puts it on a
//! queue. Otherwise it raises the signal again, unblocked, so that it has its inherited action.
//!
//! # Invariant
//!
//! Signals leave the queue in the order in which the kernel delivered them. [`signals::BARRIER`]
//! depends on that order, which tokio's separate stream for each signal would not keep.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::signals;

pub struct SignalReceiver {
    /// The signals that go to `queue`. The mutex is held both while a handler is installed and
    /// while a signal is raised again, so that a new handler cannot swallow that signal.
    caught: Arc<Mutex<SigSet>>,
    queue: UnboundedReceiver<Signal>,
}

impl SignalReceiver {
    /// Blocks the signals and starts the receiving thread. Call it before any other thread starts,
    /// because only later threads inherit the signal mask.
    pub fn start() -> io::Result<Self> {
        let blocked = SigSet::from_iter(signals::blocked());
        blocked.thread_block()?;
        let (sender, queue) = mpsc::unbounded_channel();
        let caught = Arc::new(Mutex::new(SigSet::empty()));
        let shared = Arc::clone(&caught);
        thread::Builder::new().spawn(move || {
            while let Ok(signal) = blocked.wait() {
                let caught = shared.lock().unwrap_or_else(PoisonError::into_inner);
                if caught.contains(signal) {
                    let _ = sender.send(signal);
                } else {
                    signals::raise_unblocked(signal);
                }
            }
        })?;
        Ok(Self { caught, queue })
    }

    /// From now on, delivers `signals` through [`next`](Self::next). Until this call, each of them
    /// has the action that the process inherited.
    pub(super) fn catch(&self, signals: &[Signal]) -> io::Result<()> {
        let mut caught = self.caught.lock().unwrap_or_else(PoisonError::into_inner);
        for &which in signals {
            // The handler never runs, because the signal is blocked. Installing it ends an
            // inherited "ignore", for this process and for the children that it starts afterwards.
            drop(signal(SignalKind::from_raw(which as i32))?);
            caught.add(which);
        }
        Ok(())
    }

    /// Waits for the next caught signal. It is cancel safe.
    pub(super) async fn next(&mut self) -> Option<Signal> {
        self.queue.recv().await
    }
}
