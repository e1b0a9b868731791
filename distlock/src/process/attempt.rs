//! One process's attempt at a key: asking the store, and waiting between asks.
//!
//! All of its state lives in [`Contest`], none in the future that drives it, so the task at the
//! head of the line may be dropped at any await and the next one goes on where it stopped.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::store::Store;
use crate::backend::{AcquireResult, BackendFuture, LockHandle, Validity};
use crate::runtime::backoff::{Backoff, backoff};
use crate::runtime::timeout::{Patience, before};
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;

/// With its jitter, a spinning waiter sleeps at most 100 ms.
const LONGEST_SPIN: Duration = Duration::from_millis(50);

pub(crate) struct Contest {
    pub(crate) handle: Arc<dyn LockHandle>,
    pub(crate) asking: Option<BackendFuture<'static, AcquireResult>>,
    /// Why the last ask failed, and when to ask again.
    refusal: Option<(Error, Instant)>,
    backoff: Option<Box<Backoff>>,
    /// Whether it may have a place in the store's queue.
    joined: bool,
}

impl Contest {
    pub(crate) fn new(handle: Arc<dyn LockHandle>) -> Self {
        Self {
            handle,
            asking: None,
            refusal: None,
            backoff: None,
            joined: false,
        }
    }

    /// Whether the next task gains by going on with this rather than starting afresh.
    pub(crate) fn is_worth_keeping(&self) -> bool {
        self.joined || self.asking.is_some()
    }

    /// Asks until the key is granted or `patience` is spent, and reports each refusal.
    pub(crate) async fn pursue(
        &mut self,
        store: &Store,
        options: &LockOptions,
        patience: &Patience,
        mut report: impl FnMut(Error),
    ) -> Result<Validity> {
        let (mut asked, mut in_time) = (false, false);
        loop {
            let is_new = self.asking.is_none();
            if is_new {
                self.rest(patience, asked, in_time).await?;
                in_time = !patience.is_over();
                self.joined |= in_time;
            }
            let asking = self
                .asking
                .get_or_insert_with(|| self.handle.clone().try_acquire(in_time));
            // An ask that is made in time has the whole request timeout before it.
            let wakes_in_time = is_new && in_time && store.capabilities.wakes_before_timeout;
            let answer = before(patience.overtime, asking)
                .trusting(wakes_in_time)
                .await;
            let answer = answer.ok_or_else(|| store.timed_out())?;
            self.asking = None;
            asked = true;

            let (error, retry) = match answer {
                Ok(AcquireResult::Granted(validity)) if validity.is_usable() => {
                    return Ok(validity);
                }
                Ok(AcquireResult::Granted(_)) => (too_slow(options), None),
                Ok(AcquireResult::Busy { holder, retry }) => (Error::busy(holder.as_ref()), retry),
                Err(error) if error.is_transient() => (error, None),
                Err(error) => {
                    self.joined = false;
                    return Err(error);
                }
            };
            let spin = || {
                let fresh = || Box::new(backoff(LONGEST_SPIN));
                self.backoff.get_or_insert_with(fresh).next()
            };
            let retry = retry.or_else(spin).unwrap_or(LONGEST_SPIN);
            report(error.clone());
            self.refusal = Some((error, Instant::now() + retry));
        }
    }

    /// Waits until it is time to ask, or the store calls. Fails once patience is spent, except that
    /// a caller who last asked `in_time` asks once more: a key can come free with no call.
    async fn rest(&mut self, patience: &Patience, asked: bool, in_time: bool) -> Result<()> {
        let Some((error, retry_at)) = &self.refusal else {
            return Ok(());
        };
        let wake = patience.until.map_or(*retry_at, |t| t.min(*retry_at));
        // In an outage a call is only the connection closing, and no reason to hurry.
        let (handle, listens) = (&*self.handle, !error.is_transient());
        let call = poll_fn(|cx| {
            if listens {
                handle.poll_notification(cx)
            } else {
                Poll::Pending
            }
        });
        let call = match wake > Instant::now() {
            true => before(Some(wake), call).await,
            // Not even the timer's one tick, for a caller who would not wait.
            false => call.now_or_never(),
        };
        // An inherited refusal that is due to be checked again is no answer to give.
        let is_stale = (!asked && Instant::now() >= *retry_at) || (in_time && listens);
        match call {
            None if patience.is_over() && !is_stale => Err(error.clone()),
            _ => Ok(()),
        }
    }
}
fn too_slow(options: &LockOptions) -> Error {
    Error::unavailable(format!(
        "the grant arrived with too little of its ttl ({:?}) left",
        options.ttl
    ))
}
