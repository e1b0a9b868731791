//! The requests of a holder: renewals and fencing numbers.
//!
//! # Algorithm
//!
//! A renewal moves the entry from the lease that it has to one that ends later. If it finds the entry on
//! another lease, then another renewal of ours has moved it there, and it starts again from that one.
//!
//! A fencing number is the revision of a write to the entry. Revisions rise through the whole cluster.
//!
//! # Invariants
//!
//! - Each request requires the entry to have the revision at which it was created. So it never brings
//!   back an entry that has gone, and never counts on one that a late request has created again.
//! - A move names the lease that it leaves. So one that arrives late cannot shorten the entry's life.

use std::time::{Duration, Instant};

use super::{Held, Inner, MAX_STEPS, lease_too_short, too_many_steps};
use crate::backend::etcd::proto::TxnRequest;
use crate::backend::etcd::txn;
use crate::types::error::Result;

/// A connection that has been silent for less than this is not given up, however short the `ttl` is.
const MIN_SILENCE: Duration = Duration::from_millis(150);

impl Held {
    /// Records that the entry has been seen on this lease. An older one is ignored.
    fn note_lease(&mut self, id: i64) {
        if let Some(&lease) = self.next_leases.iter().find(|lease| lease.id == id) {
            self.lease = lease;
            self.next_leases.retain(|next| next.end > lease.end);
        }
    }
}

impl Inner {
    /// Runs `read` on the grant. It returns `None` before the grant and after the release.
    fn with_held<T>(&self, read: impl FnOnce(&mut Held) -> T) -> Option<T> {
        let state = &mut *self.state.lock();
        state.held.as_mut().filter(|_| !state.is_released).map(read)
    }

    pub(super) async fn renew(&self, expiry: Duration) -> Result<bool> {
        let (started, store) = (Instant::now(), &self.store);
        // A renewal that has no reply is followed by another after a sixth of `ttl`. That one should not
        // wait behind it until the request timeout.
        if (store.client).retire_if_silent_for((self.max_ttl() / 8).max(MIN_SILENCE)) {
            store.leases.forget_all();
        }
        for _ in 0..MAX_STEPS {
            let Some((created, from)) = self.with_held(|it| (it.create_revision, it.lease)) else {
                return Ok(false);
            };
            let mut request = TxnRequest {
                compare: vec![
                    txn::created_at(self.key(), created),
                    txn::has_lease(self.key(), from.id),
                ],
                success: Vec::new(),
                failure: vec![txn::get(txn::only(self.key()))],
            };
            // If the present lease lasts long enough, the transaction only checks the entry.
            let mut to = from;
            if from.end < started + expiry {
                to = self.lease_for(started, expiry).await?;
                if to.end < started + expiry {
                    return Err(lease_too_short(expiry));
                }
                self.with_held(|held| held.next_leases.push(to));
                request
                    .success
                    .push(txn::put(self.key(), None, Some(to.id)));
            }

            let Some(outcome) = self.run_with_lease(self.key().clone(), request).await? else {
                continue;
            };
            if outcome.succeeded {
                self.with_held(|held| held.note_lease(to.id));
                return Ok(true);
            }
            match outcome.read.first() {
                Some(entry) if entry.create_revision == created => {
                    self.with_held(|held| held.note_lease(entry.lease));
                }
                _ => return Ok(false),
            }
        }
        Err(too_many_steps())
    }

    pub(super) async fn fence(&self) -> Result<Option<u64>> {
        let Some(created) = self.with_held(|held| held.create_revision) else {
            return Ok(None);
        };
        let request = TxnRequest {
            compare: vec![txn::created_at(self.key(), created)],
            success: vec![txn::put(self.key(), None, None)],
            failure: Vec::new(),
        };
        // With the directory as the subject, two holders of one lock never get the same revision.
        let outcome = self.store.batcher.run(self.directory(), request).await?;
        Ok(outcome.succeeded.then_some(outcome.revision.unsigned_abs()))
    }
}
