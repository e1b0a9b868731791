//! Acquires all the keys of one request, or none of them.
//!
//! The keys are sorted, and a call waits for a key's holder only while it has no later key. Every
//! caller uses the same order, so two requests cannot deadlock. After each key that it has waited
//! for, the call takes the free keys that follow (`free_keys`). A key that the calling body already
//! holds is re-entered instead.
//!
//! Each key that has been acquired is in a [`KeyHold`], which releases it when dropped. So a
//! failure or a cancellation at any await leaves no key behind.
//!
//! Once a drain has begun, a call that is not nested in a running body gets no further key.
//!
//! Some functions here return an `async` block, because an `async fn` would keep a second copy of
//! each argument in its future. That saves about 200 bytes for each waiting task.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::Instrument;

use super::free_keys::acquire_free_keys;
use super::guard::{Guard, KeyHolds};
use super::key_hold::KeyHold;
use super::key_wait::wait_for_key;
use super::reentry;
use super::unpolled::CancelIfUnpolled;
use crate::process::{LockerState, WaitDeadline, acquire_key, request_for_each};
use crate::runtime::clock::{CompactInstant, earliest};
use crate::runtime::wakers::isolated;
use crate::types::error::{Error, ErrorKind, Result};
use crate::types::key::Keys;
use crate::types::options::{LockOptions, Mode};

/// At the end of its wait, a caller is woken and must be polled within this time. Otherwise it
/// counts as no longer waiting.
const POLL_GRACE: Duration = Duration::from_millis(100);

/// Acquires the lock inside a tracing span, and records the outcome.
///
/// `keys` and `options` come as results, so that an invalid request is traced and counted too.
/// `wait` is `None` for no limit, and `template` is the label of the span and the metrics.
#[expect(clippy::manual_async_fn)]
pub(crate) fn acquire(
    locker: Arc<LockerState>,
    keys: Result<Keys>,
    options: Result<LockOptions>,
    wait: Option<Duration>,
    template: &'static str,
) -> impl Future<Output = Result<Guard>> {
    async move {
        #[cfg(feature = "metrics")]
        let metrics = super::metrics::WaitMetrics::begin(template);
        let mut acquiring = pin!(
            acquire_while_polled(&locker, &keys, &options, wait).instrument(tracing::info_span!(
                "distlock.wait",
                key = keys.as_ref().ok().map(|keys| &*keys[0]),
                template,
                outcome = tracing::field::Empty,
            ))
        );
        let result = isolated(acquiring.as_mut()).await;
        let failure = result.as_ref().err().map(Error::kind);
        acquiring
            .span()
            .record("outcome", failure.map_or("acquired", ErrorKind::label));
        #[cfg(feature = "metrics")]
        match &result {
            Ok(guard) => guard.set_metrics(metrics.succeed()),
            Err(error) => metrics.fail(error.kind()),
        }
        result
    }
}

/// Makes the guard of a call that has no key. Such a call is never refused. If it starts before
/// `locker` is drained, the drain treats its body like any other.
#[cfg_attr(not(feature = "metrics"), allow(unused_variables))]
pub(crate) fn acquire_no_key(locker: Option<&Arc<LockerState>>, template: &'static str) -> Guard {
    #[cfg(feature = "metrics")]
    super::metrics::count_call(template, "no_key");
    let _counted = locker.map(|locker| locker.drain.calls.enter());
    let locker = locker.filter(|locker| !locker.drain.has_begun() || reentry::is_nested(locker));
    Guard::without_key(locker.cloned())
}

/// A caller that is not polled at the end of its wait loses its place in the queue and any keys
/// that it has. If it is polled again after all, it starts again with no wait, and does so until
/// one such try has finished.
async fn acquire_while_polled(
    locker: &Arc<LockerState>,
    keys: &Result<Keys>,
    options: &Result<LockOptions>,
    wait: Option<Duration>,
) -> Result<Guard> {
    let keys = keys.as_ref().map_err(Error::clone)?;
    let options = (options.as_ref()).map_err(|error| error.clone().for_key(&keys[0]))?;
    let start = |wait| Box::pin(acquire_keys(locker.clone(), keys.clone(), *options, wait));
    let Some(mut wait) = wait else {
        return start(None).await;
    };
    let mut grace = POLL_GRACE;
    loop {
        if let Some(result) = CancelIfUnpolled::new(locker, wait, grace, start(Some(wait))).await {
            return result;
        }
        // The caller's runtime may only be overloaded. A longer grace lets it finish a try.
        (wait, grace) = (Duration::ZERO, grace * 2);
    }
}

#[expect(clippy::manual_async_fn)]
fn acquire_keys(
    locker: Arc<LockerState>,
    keys: Keys,
    options: LockOptions,
    wait: Option<Duration>,
) -> impl Future<Output = Result<Guard>> {
    async move {
        let _counted = locker.drain.calls.enter();
        let mut deadline = {
            let now = Instant::now();
            let wait_until = wait.map(|wait| now + wait);
            WaitDeadline::new(now, wait_until, locker.settings.request_timeout)
        };
        let is_shut_down = locker.is_shut_down();

        // With several keys, `min_hold` starts only when all are held. A process that dies while it
        // waits for the last one then leaves the others taken for their `ttl` only.
        let key_options = match keys.len() {
            1 => options,
            _ => LockOptions {
                min_hold: Duration::ZERO,
                ..options
            },
        };

        let mut holds = KeyHolds::with_capacity(keys.len());
        // A re-entered call ends no later than the `max_hold` of the calls around it.
        let mut max_hold_until = None;
        while let Some(key) = keys.get(holds.len()) {
            if !holds.is_empty() {
                // Each key gets at least one try with a whole request timeout.
                let request_timeout = locker.settings.request_timeout;
                deadline = WaitDeadline::new(Instant::now(), deadline.wait_until, request_timeout);
            }
            let hold = loop {
                match reentry::find(&locker, key) {
                    Some((outer, outer_until)) => {
                        let reentering = reenter(&locker, key, outer, options.mode, &deadline);
                        if let Some(hold) = Box::pin(reentering).await.transpose() {
                            max_hold_until = earliest(max_hold_until, outer_until);
                            break hold;
                        }
                    }
                    None if is_shut_down => {
                        break Err(Error::unavailable("the Locker is shut down"));
                    }
                    None => {
                        let acquiring = pin!(acquire_key(&locker, key, &key_options, &deadline));
                        let drain_begun = pin!(locker.drain.notified());
                        let grant =
                            wait_for_key(&locker, key, &deadline, acquiring, drain_begun).await;
                        break grant.map(|grant| KeyHold::direct(grant, options.mode));
                    }
                }
            };
            match hold {
                Ok(hold) => holds.push(hold),
                Err(error) => {
                    // The keys so far should be free by the time that the call returns. In an outage
                    // that would take another timeout, so they are released in the background.
                    if !holds.is_empty() && !error.is_transient() {
                        let _ = Box::pin(Guard::new(holds, None).release()).await;
                    }
                    return Err(error.for_key(key));
                }
            }
            if keys.len() > holds.len() + 1 && !is_shut_down {
                let free = acquire_free_keys(&locker, &keys, &key_options, &deadline, &mut holds);
                Box::pin(free).await?;
            }
        }

        let guard = start_max_hold(holds, max_hold_until, &options);
        // An earlier key may have been lost while the later ones were awaited.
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

/// Re-enters `outer`. It returns `None` if that is no longer a caller's hold, because a detached body
/// lost its caller while this waited for another nested call.
async fn reenter(
    locker: &Arc<LockerState>,
    key: &str,
    outer: Arc<KeyHold>,
    mode: Mode,
    deadline: &WaitDeadline,
) -> Result<Option<Arc<KeyHold>>> {
    let reentering = pin!(outer.clone().reenter(mode, deadline));
    let drain_begun = pin!(locker.drain.notified());
    let hold = wait_for_key(locker, key, deadline, reentering, drain_begun).await?;
    let is_still_inside = reentry::find(locker, key).is_some_and(|it| Arc::ptr_eq(&it.0, &outer));
    Ok(is_still_inside.then_some(hold))
}

/// Makes the guard, and starts `max_hold` from when the last key was acquired.
fn start_max_hold(
    holds: KeyHolds,
    mut reentered_until: Option<CompactInstant>,
    options: &LockOptions,
) -> Guard {
    if let (Some(max_hold), Some(last)) = (options.max_hold, holds.last()) {
        let until = last.acquired_at() + max_hold;
        for hold in &holds {
            match hold.is_reentered() {
                // The grant belongs to the outer call, so only this call's lease may end.
                true => reentered_until = earliest(reentered_until, Some(until)),
                false => hold.grant().start_max_hold(until),
            }
        }
    }
    Guard::new(holds, reentered_until)
}

/// If the call fails or is dropped in here, `min_hold` has not started, so its keys are freed at once.
async fn start_min_hold(guard: &Guard, min_hold: Duration) -> Result<()> {
    guard.check()?;
    // A single key was acquired with an expiry that covers `min_hold`. A re-entered key, or one of
    // several, was not.
    if guard.sole_grant().is_none() {
        request_for_each(guard.grants(), |grant| grant.store_min_hold(min_hold)).await?;
        guard.check()?;
    }
    guard.start_min_hold(min_hold);
    Ok(())
}
