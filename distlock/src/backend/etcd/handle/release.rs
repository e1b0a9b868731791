//! Deletes a handle's entry, or leaves it for the rest of a `min_hold`.
//!
//! # Algorithm
//!
//! A request that creates the entry may have gone unanswered, and could then arrive after the deletion.
//! So in that case the release first writes a *tombstone*, which each such request requires to be absent.
//! The tombstone is on that request's own lease. Once it has expired, the request fails for lack of a lease.
//!
//! For a `min_hold`, the entry is moved to a lease that ends just after it. A lease has whole seconds, and
//! a new leader lengthens it, so this process also deletes the entry on time if it is still running.
//!
//! # Invariants
//!
//! - A release never creates an entry, so it is safe to run twice.
//! - A deletion requires the entry to have the revision at which it was created, so one that arrives late
//!   leaves a later handle's entry alone. After an unanswered creation, that revision is not known. The
//!   entry is then deleted by its name alone, and the name is not used again.
//! - An entry that is kept is neither deleted nor expires before `keep` has passed.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use prost::bytes::Bytes;

use super::{Inner, MAX_STEPS, lease_too_short, too_many_steps};
use crate::backend::etcd::format::{State, Value};
use crate::backend::etcd::leases::Lease;
use crate::backend::etcd::names::EntryName;
use crate::backend::etcd::proto::TxnRequest;
use crate::backend::etcd::store::Store;
use crate::backend::etcd::txn;
use crate::runtime::backoff::backoff;
use crate::types::error::Result;
use crate::types::options::drift_margin;

const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// What is known about an entry that is to be deleted.
struct Deletion {
    name: Arc<EntryName>,
    /// The revision at which it was created, or 0 if it has not been seen.
    created: i64,
    /// Whether it may exist with another revision than that.
    is_in_doubt: bool,
}

impl Inner {
    pub(super) async fn release(&self, keep: Duration) -> Result<bool> {
        let started = Instant::now();
        let _operation = self.operation_lock.lock().await;
        let (created, lease_in_doubt, held_since) = {
            let mut state = self.state.lock();
            state.waiting = None;
            let held = (state.held.as_ref()).filter(|it| it.create_revision == state.created);
            (state.created, state.lease_in_doubt, held.map(|it| it.since))
        };
        if let Some(lease) = lease_in_doubt {
            self.write_tombstone(lease).await?;
        }
        let deletion = Deletion {
            name: self.name.clone(),
            created,
            is_in_doubt: lease_in_doubt.is_some(),
        };
        if let Some(since) = held_since.filter(|_| !keep.is_zero()) {
            if self.keep(created, since, started, keep).await? {
                let store = Arc::downgrade(&self.store);
                tokio::spawn(deletion.run_at(started + keep + drift_margin(keep), store));
                return Ok(true);
            }
            return deletion.run(&self.store).await.map(|_| false);
        }
        Ok(deletion.run(&self.store).await? && held_since.is_some())
    }

    async fn write_tombstone(&self, lease: Lease) -> Result<()> {
        let tombstone = self.store.names.tombstone(self.key());
        let request = TxnRequest {
            success: vec![txn::put(&tombstone, Some(Bytes::new()), Some(lease.id))],
            ..Default::default()
        };
        self.run_with_lease(tombstone, request).await?;
        Ok(())
    }

    /// Marks the entry as released, and lets it last for `keep` after `from`. It returns whether the entry
    /// was still there.
    async fn keep(
        &self,
        created: i64,
        since: Duration,
        from: Instant,
        keep: Duration,
    ) -> Result<bool> {
        let (key, mode) = (self.key(), self.options.mode);
        for _ in 0..MAX_STEPS {
            let lease = self.lease_for(from, keep).await?;
            if lease.end < from + keep {
                return Err(lease_too_short(keep));
            }
            let value = Value::encode(mode, State::Released, since);
            let request = TxnRequest {
                compare: vec![txn::created_at(key, created)],
                success: vec![txn::put(key, Some(value), Some(lease.id))],
                failure: Vec::new(),
            };
            if let Some(outcome) = self.run_with_lease(key.clone(), request).await? {
                return Ok(outcome.succeeded);
            }
        }
        Err(too_many_steps())
    }
}

impl Deletion {
    /// Returns whether the entry was there, with the revision that was expected.
    async fn run(&self, store: &Store) -> Result<bool> {
        let key = &self.name.key;
        let mut was_there = false;
        if self.created != 0 || self.is_in_doubt {
            let request = TxnRequest {
                compare: vec![txn::created_at(key, self.created)],
                success: vec![txn::delete(key)],
                failure: Vec::from_iter(self.is_in_doubt.then(|| txn::delete(key))),
            };
            let outcome = store.batcher.run(key.clone(), request).await?;
            // If the request was sent twice, the first copy is the likely reason that the entry had gone.
            was_there = outcome.succeeded || outcome.was_repeated;
        }
        self.name.set_reusable(!self.is_in_doubt);
        Ok(was_there)
    }

    /// Tries for as long as the `Locker` exists. After that, the entry goes with its lease.
    async fn run_at(self, time: Instant, store: Weak<Store>) {
        tokio::time::sleep_until(time.into()).await;
        for pause in backoff(MAX_RETRY_INTERVAL) {
            let Some(store) = store.upgrade() else { return };
            if !self.run(&store).await.is_err_and(|it| it.is_transient()) {
                return;
            }
            drop(store);
            tokio::time::sleep(pause).await;
        }
    }
}
