//! Takes the keys of one request: in order, and all or none.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::Instant;
use tracing::Instrument;

use super::guard::{Guard, Seats};
use super::key_hold::Seat;
use super::reentry;
use super::unpolled::WhilePolled;
use crate::process::grant::on_each;
use crate::process::store::Store;
use crate::process::waiter::{LocalLines, acquire};
use crate::runtime::clock::CompactInstant;
use crate::runtime::timeout::Patience;
use crate::runtime::wakers::isolated;
use crate::types::error::{Error, ErrorKind, Result};
use crate::types::key::Keys;
use crate::types::options::LockOptions;

/// How soon after a wake-up a caller whose wait is over must be polled, to count as still waiting.
const POLL_GRACE: Duration = Duration::from_millis(100);

/// What the requests of one `Locker` share.
pub(crate) struct Context {
    pub(crate) store: Arc<Store>,
    pub(crate) lines: LocalLines,
    pub(crate) ttl: Duration,
    pub(crate) wait: Duration,
    pub(crate) is_shut_down: AtomicBool,
}

/// A request whose options have been checked. One that is invalid is traced and counted too.
pub(crate) struct Order {
    pub(crate) context: Arc<Context>,
    pub(crate) keys: Result<Keys>,
    pub(crate) options: Result<LockOptions>,
    pub(crate) wait: Option<Duration>,
    pub(crate) template: &'static str,
}

impl Order {
    /// Takes the lock inside a span, and counts how that goes.
    pub(crate) async fn take_observed(self: Arc<Self>) -> Result<Guard> {
        #[cfg(feature = "metrics")]
        let waiting = crate::call::metrics::Waiting::begin(self.template);
        let mut taking = pin!(self.take_while_polled().instrument(tracing::info_span!(
            "distlock.wait",
            key = self.keys.as_ref().ok().map(|keys| &*keys[0]),
            template = self.template,
            outcome = tracing::field::Empty,
        )));
        let taken = isolated(taking.as_mut()).await;
        let failure = taken.as_ref().err().map(Error::kind);
        taking
            .span()
            .record("outcome", failure.map_or("acquired", ErrorKind::label));
        #[cfg(feature = "metrics")]
        let taken = match taken {
            Ok(guard) => Ok(guard.metered(waiting.succeed())),
            Err(error) => {
                waiting.fail(error.kind());
                Err(error)
            }
        };
        taken
    }

    /// A caller that is not polled at the end of its wait loses its place and whatever it has been
    /// granted. If it is polled again after all, it gets one more try.
    async fn take_while_polled(self: &Arc<Self>) -> Result<Guard> {
        let Some(mut wait) = self.wait.filter(|_| self.options.is_ok()) else {
            return Box::pin(self.clone().take(self.wait)).await;
        };
        let mut grace = POLL_GRACE;
        loop {
            let taking = Box::pin(self.clone().take(Some(wait)));
            if let Some(taken) = WhilePolled::new(&self.context.store, wait, grace, taking).await {
                return taken;
            }
            // Its runtime may only be overloaded, and must get to the end of a try.
            (wait, grace) = (Duration::ZERO, grace * 2);
        }
    }

    async fn take(self: Arc<Self>, wait: Option<Duration>) -> Result<Guard> {
        let keys = self.keys.as_ref().map_err(Error::clone)?;
        let options = self.options.as_ref();
        let options = options.map_err(|error| error.clone().for_key(&keys[0]))?;
        let Context { store, lines, .. } = &*self.context;
        let mut patience = {
            let now = Instant::now();
            Patience::new(now, wait.map(|wait| now + wait), store.request_timeout)
        };
        let is_shut_down = self.context.is_shut_down.load(Ordering::SeqCst);

        // The `min_hold` of several keys starts once all are ours, so a process that dies while it
        // waits for the last leaves the others for their `ttl` only.
        let asked = match keys.len() {
            1 => *options,
            _ => LockOptions {
                min_hold: Duration::ZERO,
                ..*options
            },
        };

        let mut seats = Seats::with_capacity(keys.len());
        let mut end = None;
        for key in keys {
            if !seats.is_empty() {
                patience = Patience::new(Instant::now(), patience.until, store.request_timeout);
            }
            let seat = match reentry::find(store, key) {
                Some((outer, outer_end)) => {
                    end = end.into_iter().chain(outer_end).min();
                    Box::pin(outer.enter(options.mode, &patience)).await
                }
                None if is_shut_down => Err(Error::unavailable("the Locker is shut down")),
                None => {
                    let hold = acquire(store, lines, key, &asked, &patience).await;
                    hold.map(|hold| Seat::own(hold, options.mode))
                }
            };
            match seat {
                Ok(seat) => seats.push(seat),
                Err(error) => {
                    // All or none, by the time we return; an outage is not waited out twice.
                    if !seats.is_empty() && !error.is_transient() {
                        let _ = Box::pin(Guard::new(seats, None).release()).await;
                    }
                    return Err(error.for_key(key));
                }
            }
        }

        let guard = start_max_hold(seats, end, options);
        let started = match options.min_hold.is_zero() {
            true => guard.check(),
            false => Box::pin(start_min_hold(&guard, options.min_hold)).await,
        };
        if let Err(error) = started {
            if !error.is_transient() {
                let _ = Box::pin(guard.release()).await;
            }
            return Err(error);
        }
        Ok(guard)
    }
}

/// Like `min_hold`, it counts from the last grant, and only once every key is ours.
fn start_max_hold(seats: Seats, mut end: Option<CompactInstant>, options: &LockOptions) -> Guard {
    if let (Some(max_hold), Some(last)) = (options.max_hold, seats.last()) {
        let own_end = last.began() + max_hold;
        for seat in &seats {
            match seat.is_nested() {
                true => end = end.into_iter().chain([own_end]).min(),
                false => seat.grant().end_at(own_end),
            }
        }
    }
    Guard::new(seats, end)
}

/// A call that fails or is dropped in here has no `min_hold`, so its keys are freed at once.
async fn start_min_hold(guard: &Guard, min_hold: Duration) -> Result<()> {
    guard.check()?;
    // A lone grant was asked for with its `min_hold`, but a re-entered key or one of several was not.
    if guard.sole_grant().is_none() {
        on_each(guard.grants(), |grant| grant.store_min_hold(min_hold)).await?;
        guard.check()?;
    }
    guard.grants().for_each(|grant| grant.keep_for(min_hold));
    Ok(())
}
