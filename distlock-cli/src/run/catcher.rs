//! How `distlock run` gets its signals. One thread takes them all, so they stay in order.

use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use nix::sys::signal::{SigSet, Signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::signals;

pub struct Catcher {
    caught: Arc<Mutex<SigSet>>,
    queue: UnboundedReceiver<Signal>,
}

impl Catcher {
    /// Call it before any other thread starts, since it sets the signal mask for all of them.
    pub fn start() -> io::Result<Self> {
        let taken = SigSet::from_iter(signals::taken());
        taken.thread_block()?;
        let (sender, queue) = mpsc::unbounded_channel();
        let caught = Arc::new(Mutex::new(SigSet::empty()));
        let shared = Arc::clone(&caught);
        thread::Builder::new().spawn(move || {
            while let Ok(signal) = taken.wait() {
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

    /// Until this call, each of them has the action that `distlock` inherited.
    pub fn catch(&self, signals: &[Signal]) -> io::Result<()> {
        let mut caught = self.caught.lock().unwrap_or_else(PoisonError::into_inner);
        for &which in signals {
            // This handler never runs, but a signal that has one is no longer ignored.
            drop(signal(SignalKind::from_raw(which as i32))?);
            caught.add(which);
        }
        Ok(())
    }

    pub async fn next(&mut self) -> Option<Signal> {
        self.queue.recv().await
    }
}
