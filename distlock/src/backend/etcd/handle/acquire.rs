//! Creates a handle's entry, and finds out when it is a holder.
//!
//! # Algorithm
//!
//! 1. The first transaction creates the entry if the directory is empty, which grants the lock. Otherwise
//!    it reads the queue. A call whose `min_hold` is longer than its `ttl` only reads the queue.
//! 2. From the queue that it last saw, the handle expects either to hold the lock or to wait. It writes
//!    its entry for that, and reads the queue in the same transaction. If the queue shows otherwise, it
//!    writes again. A caller that will not wait, and sees no room, writes nothing.
//! 3. A waiter watches the directory, and removes each deleted entry from its copy of the queue. It is
//!    notified once that copy shows it as a holder, and goes on at step 2.
//!
//! A waiter's lease is short, so that one that has died or frozen soon loses its place. A live waiter goes
//! through step 2 now and then to keep it.
//!
//! # Invariants
//!
//! - Only a transaction that wrote our entry, and found it among the holders, grants the lock.
//! - Each write requires the entry to be as we last saw it. So a write that arrives late cannot put a
//!   holder back on a waiter's lease.
//! - A waiter's watch is created before the read that shows it waiting, so it misses no deletion.
//! - Each write has the directory as its subject, so no two entries are created at one revision.

use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::{Held, Inner, MAX_STEPS, counted_part, lease_too_short, too_many_steps};
use crate::backend::etcd::format::{State, Value};
use crate::backend::etcd::grpc::{Outcome, Watch};
use crate::backend::etcd::leases::{Lease, round_up};
use crate::backend::etcd::proto::TxnRequest;
use crate::backend::etcd::queue::Queue;
use crate::backend::etcd::txn;
use crate::backend::{AcquireResult, Validity};
use crate::runtime::clock::wall_clock;
use crate::types::error::{Error, Result};

/// The longest that a waiter keeps its place without a sign of life, if its `ttl` is not shorter.
const MAX_WAITER_LEASE: Duration = Duration::from_secs(10);

/// A waiter that has a place in the queue.
pub(super) struct Waiting {
    watch: Watch,
    /// The queue as it was last read, without the entries whose deletion the watch has reported.
    queue: Queue,
}

/// One write of the entry.
struct Write {
    /// A time before the lease was chosen.
    started: Instant,
    since: Duration,
    lease: Lease,
    outcome: Outcome,
}

impl Inner {
    pub(super) async fn acquire(&self, enqueue: bool) -> Result<AcquireResult> {
        let _operation = self.operation_lock.lock().await;
        // If this try fails, it drops the watch, and the next one starts at step 1.
        let (mut watch, mut queue) = match self.state.lock().waiting.take() {
            Some(waiting) => (Some(waiting.watch), Some(waiting.queue)),
            None => (None, None),
        };
        // A lease for a long `min_hold` can hardly be shared, so a refused try would leave it unused.
        if queue.is_none() && self.options.min_hold > self.options.ttl {
            let directory = self.directory();
            let stored = self
                .store
                .client
                .call(txn::beginning_with(&directory))
                .await?;
            queue = Some(Queue::new(&directory, stored.kvs));
        }
        for _ in 0..MAX_STEPS {
            if self.state.lock().is_released {
                return Err(Error::unavailable("the attempt was given up"));
            }
            let own = queue.as_ref().and_then(|queue| queue.find(self.key()));
            let expects_to_hold = queue.as_ref().is_none_or(|queue| match own {
                Some(_) => queue.is_holder(self.key()),
                None => queue.has_room_for(self.options.mode),
            });
            if !expects_to_hold && own.is_none() && !enqueue {
                return Ok(AcquireResult::Busy {
                    holder: queue.and_then(|queue| queue.first_holder()),
                    retry: Some(Duration::ZERO),
                });
            }
            if !expects_to_hold && watch.is_none() {
                let directory = txn::beginning_with(&self.directory());
                watch = Some(self.store.watches.watch(directory).await?);
            }

            let seen_at = (queue.as_ref()).map(|_| own.map_or(0, |entry| entry.mod_revision));
            let Some(mut write) = self.write(expects_to_hold, seen_at).await? else {
                continue;
            };
            let was_written = write.outcome.succeeded;
            if was_written && seen_at.is_none() {
                self.state.lock().created = write.outcome.revision;
                return self.grant(write.outcome.revision, &write);
            }
            let read = Queue::new(&self.directory(), std::mem::take(&mut write.outcome.read));
            let own = read.find(self.key()).map(|entry| entry.create_revision);
            self.state.lock().created = own.unwrap_or(0);
            if let Some(create_revision) = own.filter(|_| was_written) {
                let is_holder = read.is_holder(self.key());
                if is_holder && expects_to_hold {
                    return self.grant(create_revision, &write);
                }
                if let Some(watch) = watch.take_if(|_| !is_holder && !expects_to_hold) {
                    return Ok(self.wait(Waiting { watch, queue: read }));
                }
            }
            queue = Some(read);
        }
        Err(too_many_steps())
    }

    /// Writes the entry if its last write was at `seen_at`, which is 0 for an entry that does not exist,
    /// and reads the queue. Without `seen_at`, it either creates the directory's only entry or reads.
    ///
    /// It returns `None` if the lease had gone.
    async fn write(&self, as_holder: bool, seen_at: Option<i64>) -> Result<Option<Write>> {
        let (started, since) = (Instant::now(), wall_clock());
        let (state, lease) = if as_holder {
            let expiry = self.max_ttl().max(self.options.min_hold);
            (State::Held, self.lease_for(started, expiry).await?)
        } else {
            let (leases, longest) = (&self.store.leases, self.waiter_lease());
            let lease = leases.get(started, longest * 4 / 5, longest).await?;
            (State::Waiting, lease)
        };

        let directory = txn::beginning_with(&self.directory());
        let value = Value::encode(self.options.mode, state, since);
        let mut request = TxnRequest {
            compare: vec![match seen_at {
                Some(revision) => txn::modified_at(self.key(), revision),
                None => txn::is_empty(&directory),
            }],
            success: vec![txn::put(self.key(), Some(value), Some(lease.id))],
            failure: vec![txn::get(directory.clone())],
        };
        request.success.extend(seen_at.map(|_| txn::get(directory)));

        // A creation is in doubt from now until its only copy has been answered.
        let earlier_doubt = self.state.lock().lease_in_doubt;
        if seen_at.unwrap_or(0) == 0 {
            let tombstone = self.store.names.tombstone(self.key());
            request.compare.push(txn::created_at(&tombstone, 0));
            let later = earlier_doubt.filter(|earlier| earlier.end > lease.end);
            self.state.lock().lease_in_doubt = later.or(Some(lease));
        }
        self.name.set_reusable(false);
        let outcome = self.run_with_lease(self.directory(), request).await;
        let is_settled = match &outcome {
            Ok(outcome) => !outcome.as_ref().is_some_and(|it| it.was_repeated),
            Err(failure) => !failure.may_have_run(),
        };
        if is_settled {
            self.state.lock().lease_in_doubt = earlier_doubt;
        }
        Ok(outcome?.map(|outcome| Write {
            started,
            since,
            lease,
            outcome,
        }))
    }

    fn grant(&self, create_revision: i64, write: &Write) -> Result<AcquireResult> {
        let granted = write.lease.end.saturating_duration_since(write.started);
        if granted < self.options.min_hold {
            return Err(lease_too_short(self.options.min_hold));
        }
        let mut state = self.state.lock();
        if granted < state.max_ttl {
            state.max_ttl = counted_part(granted);
        }
        state.held = Some(Held {
            create_revision,
            since: write.since,
            lease: write.lease,
            next_leases: Vec::new(),
        });
        Ok(AcquireResult::Granted(Validity::Until {
            sent: write.started,
            lease: state.max_ttl,
        }))
    }

    fn wait(&self, waiting: Waiting) -> AcquireResult {
        let holder = waiting.queue.first_holder();
        self.state.lock().waiting = Some(Box::new(waiting));
        AcquireResult::Busy {
            holder,
            retry: Some(self.waiter_lease() / 3),
        }
    }

    fn waiter_lease(&self) -> Duration {
        round_up(self.options.ttl).min(MAX_WAITER_LEASE)
    }

    /// Is ready when the waiter has become a holder, or has lost its entry or its watch.
    pub(super) fn poll_turn(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        let Some(waiting) = &mut state.waiting else {
            return Poll::Pending;
        };
        while let Some(deleted) = ready!(waiting.watch.poll_deletion(cx)) {
            if !waiting.queue.remove(&deleted) {
                continue;
            }
            if deleted.key == self.key() {
                break;
            }
            if waiting.queue.is_holder(self.key()) {
                return Poll::Ready(());
            }
        }
        state.waiting = None;
        Poll::Ready(())
    }
}
