//! Waiters that are polled for a moment, and then kept alive without ever being polled again. Once
//! their `wait` has passed, they must not block anyone.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, Locker};
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use crate::history::{Event, Journal};
use crate::wait::{LoadAdjustedTimer, POLL_INTERVAL};
use crate::workload::{Kind, UNPOLLED_WAIT};

/// The time limit for acquiring a key at the end. It allows for the other workers to finish.
const ACQUIRE_LIMIT: Duration = Duration::from_secs(9);

type Waiter = Pin<Box<dyn Future<Output = Result<Guard, Error>>>>;

#[derive(Default)]
pub struct Unpolled(Vec<(Kind, String, Waiter)>);

impl Unpolled {
    /// Adds an unpolled waiter on each contended key of these kinds, unless the lock is granted
    /// while the waiter is still being polled. Returns the total number of unpolled waiters.
    pub async fn add_waiters(&mut self, locker: &Locker, kinds: &[Kind], rng: &mut Rng) -> usize {
        let chosen = [Kind::LongHeld, Kind::Writer, Kind::Permit, Kind::Contended];
        for kind in chosen.into_iter().filter(|kind| kinds.contains(kind)) {
            for key in kind.keys() {
                let request = kind.request(locker, std::slice::from_ref(&key));
                let mut waiter: Waiter = Box::pin(request.wait(UNPOLLED_WAIT).into_future());
                let is_waiting = match kind {
                    // These keys are usually free, so only the first poll is sure to be pending.
                    Kind::Contended => {
                        poll_fn(|cx| Poll::Ready(waiter.as_mut().poll(cx).is_pending())).await
                    }
                    _ => {
                        let time = Duration::from_millis(rng.u64(1..40));
                        timeout(time, &mut waiter).await.is_err()
                    }
                };
                if is_waiting {
                    self.0.push((kind, key, waiter));
                }
            }
        }
        self.0.len()
    }

    /// Checks that this process can acquire the key of each unpolled waiter, and records the first
    /// that it cannot. It is called once the worker's other tasks have finished.
    pub async fn check_keys_are_free(&self, locker: &Locker, journal: &Journal) {
        for (kind, key, _) in &self.0 {
            let request = kind.request(locker, std::slice::from_ref(key));
            let is_acquired = tokio::select! {
                result = request.wait_forever().run(|_| async {}) => {
                    // A lease that was lost had been acquired.
                    result.err().is_none_or(|error| error.kind() == ErrorKind::Lost)
                }
                () = acquire_limit() => false,
            };
            if !is_acquired {
                return journal.record(Event::Blocked { key: key.clone() });
            }
        }
    }
}

/// Completes once [`ACQUIRE_LIMIT`] has passed.
async fn acquire_limit() {
    let mut timer = LoadAdjustedTimer::start();
    while !timer.has_exceeded(ACQUIRE_LIMIT) {
        sleep(POLL_INTERVAL).await;
    }
}
