//! Undoing a ticket at the store, whoever stops waiting for that.
//!
//! A [`Release`] is tried by its caller if there is one. Dropped unfinished, at any await or
//! outside any runtime, it moves to the library's thread, which retries until the key would have
//! expired anyway.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::store::Store;
use crate::backend::{AcquireResult, BackendFuture, LockHandle};
use crate::runtime::backoff::backoff;
use crate::runtime::clock::{Clock, CompactInstant};
use crate::runtime::{exit, logging};
use crate::types::error::Result;

/// How long an unanswered acquire is given before the release is sent regardless.
const STRAGGLER: Duration = Duration::from_millis(200);
const LONGEST_RETRYING: Duration = Duration::from_secs(600);

/// Whose ticket is released.
pub(crate) trait Owner: Send + Sync {
    fn store(&self) -> &Store;
    fn key(&self) -> &Arc<str>;
    fn handle(&self) -> &Arc<dyn LockHandle>;
    /// Called once, when the first try has ended.
    fn tried(&self);
}

pub(crate) struct Job {
    pub(crate) owner: Arc<dyn Owner>,
    /// The key stays taken until then.
    pub(crate) keep_until: Option<CompactInstant>,
    /// The longest that the store could still remember the ticket.
    pub(crate) expiry: Duration,
    /// An acquire in flight, which the release must not overtake.
    pub(crate) asking: Option<BackendFuture<'static, AcquireResult>>,
    /// Whether the holder believes in its lease, so that finding it gone is news.
    pub(crate) expects_to_hold: bool,
    pub(crate) is_tried: bool,
}

pub(crate) struct Release(Option<Job>);

impl Release {
    pub(crate) fn new(job: Job) -> Self {
        job.owner.store().releases.begin();
        Self(Some(job))
    }

    /// Whether the key was still ours.
    pub(crate) async fn run(&mut self) -> Result<bool> {
        let Some(job) = &mut self.0 else {
            return Ok(false);
        };

        let answer = job.send().await;
        match answer {
            Ok(_) => self.0.take().into_iter().for_each(Job::succeed),
            Err(_) => job.note_tried(),
        }
        answer
    }
}

impl Drop for Release {
    fn drop(&mut self) {
        let Some(mut job) = self.0.take() else {
            return;
        };
        if job.asking.is_none() && !job.owner.handle().needs_release() {
            return job.finish();
        }
        let expected = job.expects_to_hold;
        if job.owner.store().capabilities.is_serverless
            && let Some(Ok(was_ours)) = job.send().now_or_never()
        {
            return job.finish_unattended(was_ours || !expected);
        }
        let store = job.owner.store();
        let pending = exit::ExitDelay::begin(store.release_patience());
        store.background.spawn(job.persist(pending));
    }
}

impl Job {
    fn send(&mut self) -> impl Future<Output = Result<bool>> {
        // Whatever happens to this try, a later one can no longer tell a loss from its success.
        self.expects_to_hold = false;
        let store = self.owner.store();
        let keep = self.keep_until.map(|t| t - store.capabilities.clock.now());
        store.in_time(
            self.owner
                .handle()
                .clone()
                .release(keep.unwrap_or_default()),
        )
    }

    async fn persist(mut self, pending: Option<exit::ExitDelay>) {
        if let Some(asking) = self.asking.take() {
            let _ = tokio::time::timeout(STRAGGLER, asking).await;
        }
        let give_up = Clock::Monotonic.now() + self.expiry.min(LONGEST_RETRYING);

        for pause in backoff(Duration::from_millis(500)) {
            let expected = self.expects_to_hold;
            let owner = self.owner.clone();
            let permit = match self.is_tried {
                true => owner.store().repeated_releases.acquire().await,
                false => owner.store().first_releases.acquire().await,
            };
            let answer = self.send().await;
            drop(permit);
            match answer {
                Ok(was_ours) => {
                    pending.iter().for_each(exit::ExitDelay::note_progress);
                    return self.finish_unattended(was_ours || !expected);
                }
                Err(error) if Clock::Monotonic.now() >= give_up || !error.is_transient() => {
                    let key = self.owner.key().clone();
                    logging::emit(move || {
                        let key = &*key;
                        tracing::warn!(key, %error, "the release failed; the lock is left to expire");
                    });
                    break;
                }
                Err(_) => self.note_tried(),
            }
            tokio::time::sleep(pause).await;
        }
        self.finish();
    }

    fn note_tried(&mut self) {
        if !std::mem::replace(&mut self.is_tried, true) {
            self.owner.tried();
        }
    }

    fn finish_unattended(self, as_expected: bool) {
        if !as_expected {
            let key = self.owner.key().clone();
            logging::emit(move || {
                tracing::warn!(key = &*key, "the lock was lost before its release");
            });
        }
        self.succeed();
    }

    fn succeed(self) {
        self.owner.store().releases.note_progress();
        self.finish();
    }

    fn finish(mut self) {
        self.note_tried();
        self.owner.store().releases.end();
    }
}
