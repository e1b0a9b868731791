//! One owner's handle on one Redlock.
//!
//! An acquire runs in rounds. A round makes a native handle for each server, all with one new owner
//! token, and tries them in parallel. If a majority grants the key, the lock is held, and those
//! handles also serve its renewals, fences and release. Otherwise the round is released everywhere.
//! Another round follows after a short pause, if contenders only split the servers between them or
//! another permit is free.
//!
//! # Invariants
//!
//! - A grant, a renewal or a fence succeeds only if a majority of the servers confirms it. Any two
//!   majorities share a server, and that server does not grant conflicting locks.
//! - The lease is counted from before the round's first request.
//! - Each round has its own token. The release of a failed round may arrive late, and must not undo
//!   the next round.
//! - A holder of a permit has the same permit index on every server. If servers only counted their
//!   holders, different majorities could together admit too many.

use std::future::ready;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;

use super::Redlock;
use super::votes::{self, PendingVotes, Votes};
use crate::backend::redis::deployment::Deployment;
use crate::backend::redis::locks::in_flight::EXIT_DELAY;
use crate::backend::redis::locks::native::{AcquireReply, IfBusy, NativeHandle};
use crate::backend::redis::protocol::{KeySpace, LockOwner};
use crate::backend::{AcquireResult, BackendFuture, LockHandle, Validity};
use crate::runtime::backoff::backoff;
use crate::runtime::{exit, thread, timeout};
use crate::types::error::Result;
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Holder;

/// The most rounds in one `try_acquire`.
const MAX_ROUNDS: usize = 6;

/// A permit's index is stored as the last four decimal digits of its owner token's serial.
pub(super) const MAX_PERMITS: u64 = 10_000;

pub(super) struct RedlockHandle {
    servers: Arc<[Arc<Deployment>]>,
    keyspace: Arc<KeySpace>,
    first_index: u64,
    key: Arc<str>,
    options: LockOptions,
    /// The current round. The mutex is never held across an await.
    round: Mutex<Round>,
}

#[derive(Default)]
struct Round {
    /// A handle for each server. It is empty before the first round and after a round has failed.
    handles: Vec<Arc<NativeHandle>>,
    /// The acquires that had no reply yet when a majority granted the lock. They are kept until the
    /// release, because a connection does not write an acquire whose future has been dropped.
    pending_acquires: Option<PendingVotes<AcquireReply>>,
}

impl RedlockHandle {
    pub(super) fn new(backend: &Redlock, key: &Arc<str>, options: &LockOptions) -> Self {
        Self {
            servers: backend.servers.clone(),
            keyspace: backend.keyspace.clone(),
            first_index: backend.first_index,
            key: key.clone(),
            options: *options,
            round: Mutex::default(),
        }
    }

    /// Runs `request` with the index and the handle of each server, as [`votes::collect`]
    /// describes.
    async fn send_to_all<T: 'static>(
        &self,
        request: impl Fn(usize, Arc<NativeHandle>) -> BackendFuture<'static, T>,
        is_decided: impl Fn(&Votes<T>) -> bool,
    ) -> (Votes<T>, PendingVotes<T>) {
        let handles = self.round.lock().handles.clone();
        let requests = handles
            .into_iter()
            .enumerate()
            .map(|(index, handle)| request(index, handle));
        votes::collect(&self.servers, requests, is_decided).await
    }

    /// Returns the round's permit index. If no `free_index` is known, the rounds of one `Locker` take
    /// consecutive indexes, so that its own callers do not try the same one.
    fn begin_round(&self, free_index: Option<u64>, permits: u64) -> u64 {
        let serial = self.keyspace.next_serial();
        let permit_index = free_index.unwrap_or(self.first_index + serial) % permits;
        let serial = serial * MAX_PERMITS + permit_index;
        let handles = self.servers.iter().map(|server| {
            let owner =
                LockOwner::for_redlock(&self.keyspace, &self.key, serial, self.options.mode);
            Arc::new(NativeHandle::new(server.clone(), owner, &self.options))
        });
        *self.round.lock() = Round {
            handles: handles.collect(),
            pending_acquires: None,
        };
        permit_index
    }

    async fn acquire(&self, if_busy: IfBusy) -> Result<AcquireResult> {
        let permits = match self.options.mode {
            Mode::Permits(permits) => u64::from(permits),
            _ => 1,
        };
        let mut free_index = None;
        let mut pauses = backoff(Duration::from_millis(8)).take(MAX_ROUNDS - 1);
        loop {
            // An earlier call may have left a round behind. A release that fails here is sent again
            // in the background, and cannot affect the new round.
            let _ = self.release_round(Duration::ZERO).await;
            let permit_index = self.begin_round(free_index, permits);
            let sent = Instant::now();
            // Half of an even number of servers can prevent a grant, but it takes a quorum of
            // replies to tell a busy lock from an outage.
            let is_decided = |votes: &Votes<_>| {
                votes.has_majority(is_granted)
                    || (votes.prevents_majority(|it| !is_granted(it)) && votes.has_quorum())
            };
            let vote = |_, handle: Arc<NativeHandle>| handle.vote(if_busy);
            let (votes, pending) = self.send_to_all(vote, is_decided).await;
            if votes.has_majority(is_granted) {
                self.round.lock().pending_acquires = Some(pending);
                let lease = self.options.ttl;
                return Ok(AcquireResult::Granted(Validity::Until { sent, lease }));
            }

            drop(pending);
            let _ = self.release_round(Duration::ZERO).await;
            self.round.lock().handles.clear();
            votes.require_quorum()?;

            // Each server reports a permit that it has free. If they differ, try the farthest one, so
            // that the rounds do not go back and forth between two that are each taken somewhere.
            free_index = (votes.replies())
                .filter_map(|reply| reply.free_permit_index.map(u64::from))
                .max_by_key(|free| (free + permits - permit_index) % permits);

            // The servers are split if no holder has a majority, even with those that did not
            // reply.
            let (holder, support) = most_named_holder(&votes);
            let without_reply = self.servers.len() - votes.replies().count();
            let is_split = support + without_reply < votes.majority();
            match pauses.next().filter(|_| is_split || free_index.is_some()) {
                Some(pause) => timeout::sleep(pause).await,
                None => {
                    return Ok(AcquireResult::Busy {
                        holder,
                        retry: None,
                    });
                }
            }
        }
    }

    /// Renews the key on every server, and acquires it again on a minority that does not have it.
    async fn renew_round(&self, expiry: Duration) -> Result<bool> {
        let renew =
            |_, handle: Arc<NativeHandle>| async move { handle.renew(expiry).await }.boxed();
        let (mut votes, _) = self.send_to_all(renew, |_| false).await;
        if votes.prevents_majority(|is_ours| !is_ours) {
            return Ok(false);
        }
        if votes.count(|is_ours| !is_ours) > 0 {
            // The lease is still valid and was not shown to be lost. So nobody else has a majority,
            // and it is safe to acquire the key where it is free. Otherwise the next server to fail
            // could end the lease.
            let repair = |index: usize, handle: Arc<NativeHandle>| match &votes.0[index] {
                Some(Ok(false)) => async move { handle.vote_again(expiry).await }.boxed(),
                vote => ready(vote.clone().unwrap_or_else(|| Err(votes.error()))).boxed(),
            };
            (votes, _) = self.send_to_all(repair, |_| false).await;
        }
        match votes.has_majority(|&is_ours| is_ours) {
            true => Ok(true),
            false => Err(votes.error()),
        }
    }

    /// Takes two round trips. The first finds the highest next number of a majority, and the second
    /// raises a majority's counters to at least that. Any later majority includes one of those
    /// servers, and so gives a higher number.
    async fn next_fence(&self) -> Result<Option<u64>> {
        let Some(number) = self.fence_on_majority(0).await? else {
            return Ok(None);
        };
        Ok(self.fence_on_majority(number).await?.map(|_| number))
    }

    /// The highest fencing number that the servers give, or `None` if the lock is not ours.
    async fn fence_on_majority(&self, minimum: u64) -> Result<Option<u64>> {
        let fence = |_, handle: Arc<NativeHandle>| {
            async move { handle.fence_at_least(minimum).await }.boxed()
        };
        let is_decided = |votes: &Votes<_>| votes.has_majority(Option::is_some);
        let (votes, _) = self.send_to_all(fence, is_decided).await;
        if votes.has_majority(Option::is_some) {
            Ok(votes.replies().flatten().copied().max())
        } else if votes.prevents_majority(Option::is_none) {
            Ok(None)
        } else {
            Err(votes.error())
        }
    }

    /// Releases the current round on every server. The slowest ones finish in the background.
    async fn release_round(&self, keep: Duration) -> Result<bool> {
        if !self.needs_release() {
            return Ok(false);
        }
        self.round.lock().pending_acquires = None;
        let release = |_, handle: Arc<NativeHandle>| {
            let mut retry = ReleaseOnDrop {
                handle: Some(handle.clone()),
                keep,
            };
            async move { handle.release(keep).await.inspect(|_| retry.cancel()) }.boxed()
        };
        let is_decided = |votes: &Votes<bool>| votes.has_majority(|&was_ours| was_ours);
        let (votes, mut pending) = self.send_to_all(release, is_decided).await;
        if !pending.is_empty() {
            spawn_release(async move { while pending.next().await.is_some() {} })?;
        }
        votes.require_quorum()?;
        Ok(!votes.prevents_majority(|was_ours| !was_ours))
    }
}

fn is_granted(reply: &AcquireReply) -> bool {
    matches!(reply.result, AcquireResult::Granted(_))
}

/// The holder that most of the refusing servers name, and the number of those servers. All holders
/// that are not distlock's count as one, which is `None`.
fn most_named_holder(votes: &Votes<AcquireReply>) -> (Option<Holder>, usize) {
    let holders = || {
        votes.replies().filter_map(|reply| match &reply.result {
            AcquireResult::Busy { holder, .. } => Some(holder),
            AcquireResult::Granted(_) => None,
        })
    };
    let support = |holder: &_| holders().filter(|other| *other == holder).count();
    let leader = holders().max_by_key(|holder| support(holder));
    (leader.cloned().flatten(), leader.map_or(0, support))
}

/// Sends one server's release once more, from the background thread, if the first try fails or is
/// dropped. A Redlock's release succeeds without a minority, so nothing else would retry it there,
/// and the key would stay until it expired.
struct ReleaseOnDrop {
    handle: Option<Arc<NativeHandle>>,
    keep: Duration,
}

impl ReleaseOnDrop {
    fn cancel(&mut self) {
        self.handle = None;
    }
}

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take() {
            let keep = self.keep;
            let _ = spawn_release(async move { drop(handle.release(keep).await) });
        }
    }
}

/// Finishes a minority's release on the background thread. An exiting process waits briefly for it.
fn spawn_release(release: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    let exit_delay = exit::ExitDelay::begin(EXIT_DELAY);
    thread::runtime()?.spawn(async move {
        release.await;
        drop(exit_delay);
    });
    Ok(())
}

impl LockHandle for RedlockHandle {
    fn try_acquire(self: Arc<Self>, enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire(IfBusy::new(enqueue)).await })
    }

    fn try_acquire_early(self: Arc<Self>) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire(IfBusy::Yield).await })
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(self.renew_round(expiry))
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(self.next_fence())
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move { self.release_round(keep).await })
    }

    fn needs_release(&self) -> bool {
        let round = self.round.lock();
        round.handles.iter().any(|handle| handle.needs_release())
    }
}
