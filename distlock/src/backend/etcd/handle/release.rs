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
//! - An entry that is kept is neither deleted nor expires before `keep` has passed.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use prost::bytes::Bytes;

use super::{Inner, MAX_STEPS, lease_too_short, too_many_steps};
use crate::backend::etcd::format::{State, Value};
use crate::backend::etcd::proto::TxnRequest;
use crate::backend::etcd::store::Store;
use crate::backend::etcd::txn;
use crate::types::error::Result;
use crate::types::options::drift_margin;

impl Inner {
    pub(super) async fn release(&self, keep: Duration) -> Result<bool> {
        let started = Instant::now();
        let _operation = self.operation_lock.lock().await;
        self.state.lock().waiting = None;
        self.forbid_creation().await?;
        let (may_have_entry, held) = {
            let state = self.state.lock();
            let held = (state.held.as_ref()).map(|it| (it.create_revision, it.since));
            (state.may_have_entry, held)
        };
        match held {
            _ if !may_have_entry => Ok(false),
            Some((created, since)) if !keep.is_zero() => {
                self.keep(created, since, started, keep).await
            }
            _ => self.delete(held.map(|(created, _)| created)).await,
        }
    }

    /// Writes the tombstone, if it is needed.
    async fn forbid_creation(&self) -> Result<()> {
        let Some(lease) = self.state.lock().lease_in_doubt else {
            return Ok(());
        };
        let tombstone = self.store.names.tombstone(&self.key);
        let request = TxnRequest {
            success: vec![txn::put(&tombstone, Some(Bytes::new()), Some(lease.id))],
            ..Default::default()
        };
        self.run_with_lease(tombstone, request).await?;
        let mut state = self.state.lock();
        (state.lease_in_doubt, state.may_have_entry) = (None, true);
        Ok(())
    }

    /// Returns whether the entry was the one that had been granted the lock, at the revision `created`.
    async fn delete(&self, created: Option<i64>) -> Result<bool> {
        let request = TxnRequest {
            compare: Vec::from_iter(created.map(|it| txn::created_at(&self.key, it))),
            success: vec![txn::delete(&self.key)],
            failure: vec![txn::delete(&self.key)],
        };
        let outcome = self.store.batcher.run(self.key.clone(), request).await?;
        self.state.lock().may_have_entry = false;
        // If the request was sent twice, the first copy is the likely reason that the entry had gone.
        Ok(created.is_some() && (outcome.succeeded || outcome.was_repeated))
    }

    async fn keep(
        &self,
        created: i64,
        since: Duration,
        from: Instant,
        keep: Duration,
    ) -> Result<bool> {
        let value = Value::encode(self.options.mode, State::Released, since);
        for _ in 0..MAX_STEPS {
            let lease = self.lease_for(from, keep).await?;
            if lease.end < from + keep {
                return Err(lease_too_short(keep));
            }
            let request = TxnRequest {
                compare: vec![txn::created_at(&self.key, created)],
                success: vec![txn::put(&self.key, Some(value.clone()), Some(lease.id))],
                failure: vec![txn::delete(&self.key)],
            };
            if let Some(outcome) = self.run_with_lease(self.key.clone(), request).await? {
                if outcome.succeeded {
                    let (store, key) = (Arc::downgrade(&self.store), self.key.clone());
                    tokio::spawn(delete_at(from + keep + drift_margin(keep), store, key));
                }
                return Ok(outcome.succeeded);
            }
        }
        Err(too_many_steps())
    }
}

/// Tries once, and only if the `Locker` still exists. Otherwise the entry goes with its lease.
async fn delete_at(time: Instant, store: Weak<Store>, key: Bytes) {
    tokio::time::sleep_until(time.into()).await;
    if let Some(store) = store.upgrade() {
        let request = TxnRequest {
            success: vec![txn::delete(&key)],
            ..Default::default()
        };
        let _ = store.batcher.run(key, request).await;
    }
}
