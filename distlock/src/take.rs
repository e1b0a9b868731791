//! Takes the keys of one request: in order, and all or none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::time::Instant;
use tracing::Instrument;

use crate::acquire::{LocalLines, acquire};
use crate::clock::Moment;
use crate::deadline::Patience;
use crate::error::{Error, ErrorKind, Result};
use crate::guard::{Guard, Seats};
use crate::key::Keys;
use crate::reentry;
use crate::seat::Seat;
use crate::store::Store;
use crate::terms::Terms;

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
    pub(crate) terms: Result<Terms>,
    pub(crate) wait: Option<Duration>,
    pub(crate) template: &'static str,
}

impl Order {
    /// Takes the lock inside a span, and counts how that goes.
    pub(crate) async fn take_observed(&self) -> Result<Guard> {
        #[cfg(feature = "metrics")]
        let waiting = crate::meter::Waiting::begin(self.template);
        let mut taking = std::pin::pin!(self.take().instrument(tracing::info_span!(
            "distlock.wait",
            key = self.keys.as_ref().ok().map(|keys| &*keys[0]),
            template = self.template,
            outcome = tracing::field::Empty,
        )));
        let taken = taking.as_mut().await;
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

    async fn take(&self) -> Result<Guard> {
        let keys = self.keys.as_ref().map_err(Error::clone)?;
        let terms = self.terms.as_ref();
        let terms = terms.map_err(|error| error.clone().for_key(&keys[0]))?;
        let Context { store, lines, .. } = &*self.context;
        let mut patience = {
            let now = Instant::now();
            Patience::new(now, self.wait.map(|wait| now + wait), store.request_timeout)
        };
        let is_shut_down = self.context.is_shut_down.load(Ordering::SeqCst);

        let mut seats = Seats::with_capacity(keys.len());
        let mut end = None;
        for key in keys {
            if !seats.is_empty() {
                patience = Patience::new(Instant::now(), patience.until, store.request_timeout);
            }
            let seat = match reentry::find(store, key) {
                Some((outer, outer_end)) => {
                    end = end.into_iter().chain(outer_end).min();
                    Box::pin(outer.enter(terms.mode, &patience)).await
                }
                None if is_shut_down => Err(Error::unavailable("the Locker is shut down")),
                None => {
                    let hold = acquire(store, lines, key, terms, &patience).await;
                    hold.map(|hold| Seat::own(hold, terms.mode))
                }
            };
            match seat {
                Ok(seat) => seats.push(seat),
                Err(error) => {
                    // All or none, by the time we return; an outage is not waited out twice.
                    if !seats.is_empty() && !error.is_outage() {
                        let _ = Box::pin(Guard::new(seats, None).release()).await;
                    }
                    return Err(error.for_key(key));
                }
            }
        }

        match begin(seats, end, terms) {
            Ok(guard) => Ok(guard),
            Err((guard, error)) => {
                let _ = Box::pin(guard.release()).await;
                Err(error)
            }
        }
    }
}

/// Starts both holds, which count from the last grant, and only once every key is ours.
fn begin(seats: Seats, mut end: Option<Moment>, terms: &Terms) -> Result<Guard, (Guard, Error)> {
    if let (Some(max_hold), Some(last)) = (terms.max_hold, seats.last()) {
        let own_end = last.began() + max_hold;
        for seat in &seats {
            match seat.is_nested() {
                true => end = end.into_iter().chain([own_end]).min(),
                false => seat.grant().end_at(own_end),
            }
        }
    }
    let guard = Guard::new(seats, end);
    if let Err(error) = guard.check() {
        return Err((guard, error));
    }
    if !terms.min_hold.is_zero() {
        // An earlier key may have been renewed, to a mere `ttl`, while a later one was awaited.
        let tell_store = guard.sole_grant().is_none();
        for grant in guard.grants() {
            grant.keep_for(terms.min_hold, tell_store);
        }
    }
    Ok(guard)
}
