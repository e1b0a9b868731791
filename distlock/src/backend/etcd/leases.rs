//! The etcd leases of one `Locker`, which its entries share.
//!
//! # Algorithm
//!
//! A lease is granted once and is never kept alive, so it has a fixed end. A caller names a length, and
//! the earliest end that suits it. It gets the latest lease of that length, or a new one if that ends too
//! soon. An entry is renewed by moving it to a later lease.
//!
//! A longer lease that happens to end at the right time is never used, because a new leader would start it
//! again at its full length.
//!
//! A keep-alive would save that write, but nothing can be counted from it:
//!
//! - It does not go through the cluster's log, so a leader that has been deposed can still answer it.
//! - A deposed leader does not see the keep-alives that its successor answers. On etcd 3.4, it revokes
//!   those leases when it resumes from a pause.
//! - It would keep every entry of the lease alive, including one whose deletion has failed.
//!
//! # Invariants
//!
//! - No member lets a lease expire before [`Lease::end`]. That counts from before the grant was sent, and
//!   each member counts from a time after it. A new leader starts the count again, which only lengthens it.
//! - `end` counts the shorter of the time that was requested and the time that was granted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use super::grpc::Client;
use super::proto::LeaseGrantRequest;
use crate::types::error::{Error, Result};

/// The shortest lease that etcd grants with its default election timeout.
pub(super) const MIN_LEASE: Duration = Duration::from_secs(2);

/// How many writes may use one lease. For a user other than root, etcd checks the permission for every
/// key of a lease each time that one is added.
const MAX_USES: usize = 500;

#[derive(Clone, Copy)]
pub(super) struct Lease {
    pub(super) id: i64,
    pub(super) end: Instant,
}

/// A lease that is being granted, or has been.
struct Slot {
    /// The end that was requested.
    end: Instant,
    grant: Shared<BoxFuture<'static, Result<Lease>>>,
    uses: usize,
}

pub(super) struct Leases {
    client: Arc<Client>,
    /// The latest lease of each length, if it can take more entries.
    slots: Mutex<HashMap<Duration, Slot>>,
}

/// Rounds up to a time that etcd can grant.
pub(super) fn round_up(time: Duration) -> Duration {
    Duration::from_secs(time.as_secs() + u64::from(time.subsec_nanos() > 0)).max(MIN_LEASE)
}

impl Leases {
    pub(super) fn new(client: Arc<Client>) -> Self {
        Self {
            client,
            slots: Mutex::default(),
        }
    }

    /// A lease that ends no earlier than `from` plus `shortest`, unless the server grants less, and no
    /// later than `longest` from now, unless it grants more. `from` must not be in the future, and
    /// `longest` must be whole seconds and at least `shortest`.
    pub(super) async fn get(
        &self,
        from: Instant,
        shortest: Duration,
        longest: Duration,
    ) -> Result<Lease> {
        let (end, grant) = {
            let (mut slots, now) = (self.slots.lock(), Instant::now());
            let suits = |slot: &Slot| slot.end >= from + shortest && slot.uses < MAX_USES;
            if !slots.get(&longest).is_some_and(suits) {
                slots.retain(|&length, slot| length != longest && slot.end > now);
            }
            let slot = slots
                .entry(longest)
                .or_insert_with(|| self.grant(now, longest));
            slot.uses += 1;
            (slot.end, slot.grant.clone())
        };
        let lease = grant.await;
        // If the server has granted less, the slot's end is wrong, so nobody else may rely on it.
        if !lease.as_ref().is_ok_and(|lease| lease.end == end) {
            (self.slots.lock()).retain(|&length, slot| length != longest || slot.end != end);
        }
        lease
    }

    fn grant(&self, sent: Instant, ttl: Duration) -> Slot {
        let client = self.client.clone();
        let grant = async move {
            let seconds = ttl.as_secs().cast_signed();
            let granted = client.call(LeaseGrantRequest { ttl: seconds }).await?;
            match (granted.id, granted.ttl.min(seconds)) {
                (0, _) | (_, ..=0) => Err(Error::unavailable("etcd granted no lease")),
                (id, seconds) => Ok(Lease {
                    id,
                    end: sent + Duration::from_secs(seconds.unsigned_abs()),
                }),
            }
        };
        Slot {
            end: sent + ttl,
            grant: grant.boxed().shared(),
            uses: 0,
        }
    }

    /// Makes later callers get new leases, because these may have been revoked, or their grants may be
    /// waiting on a connection that does not answer.
    pub(super) fn forget_all(&self) {
        self.slots.lock().clear();
    }
}
