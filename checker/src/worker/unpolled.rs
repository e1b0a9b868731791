//! Waiters that are polled for a moment, and then kept alive for good without being polled again.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use distlock::{Error, Guard, Locker};
use fastrand::Rng;
use tokio::time::timeout;

use crate::history::{Event, Journal};
use crate::workload::{Kind, UNPOLLED_WAIT};

/// Long enough for the other workers to finish.
const PROBE_WAIT: Duration = Duration::from_secs(9);

type Waiter = Pin<Box<dyn Future<Output = Result<Guard, Error>>>>;

#[derive(Default)]
pub struct Unpolled(Vec<(Kind, String, Waiter)>);

impl Unpolled {
    /// Leaves one on each contended key of these kinds, unless it is granted while it is polled.
    /// Returns how many there are by now.
    pub async fn leave(&mut self, locker: &Locker, kinds: &[Kind], rng: &mut Rng) -> usize {
        let chosen = [Kind::Long, Kind::Writer, Kind::Permit, Kind::Hot];
        for kind in chosen.into_iter().filter(|kind| kinds.contains(kind)) {
            for key in kind.keys() {
                let request = kind.request(locker, std::slice::from_ref(&key));
                let mut waiter: Waiter = Box::pin(request.wait(UNPOLLED_WAIT).into_future());
                let is_waiting = match kind {
                    // These keys are mostly free, so only the first poll is sure to be pending.
                    Kind::Hot => {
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

    /// Once nobody else wants the keys, this process must be able to take each of them.
    pub async fn probe(&self, locker: &Locker, journal: &Journal) {
        for (kind, key, _) in &self.0 {
            let request = kind.request(locker, std::slice::from_ref(key));
            if request.wait(PROBE_WAIT).run(|_| async {}).await.is_err() {
                return journal.record(Event::Blocked { key: key.clone() });
            }
        }
    }
}
