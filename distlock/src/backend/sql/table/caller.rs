//! One connection on the caller's own runtime, for an acquire or a release that has no other beside it.
//!
//! A batch runs on the background thread, which costs a thread switch before and after each statement. A
//! lone request gains nothing from a batch, so it runs in its caller's task. One task then gets 23% more
//! locks per second on MariaDB, and 55% more on PostgreSQL, where the connection also prepares statements.
//!
//! The connection belongs to the runtime that opened it, and only requests on that runtime use it. No
//! request waits for it to become free, so a runtime that is blocked or gone delays no other. The runtime
//! must be multi-threaded, because any other may stop running, and could then not even close the socket.
//!
//! The mutex is held while the connection is being opened or used. The connection is taken out for each
//! request, so a request that fails or is dropped closes it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use futures_util::future::BoxFuture;
use tokio::runtime::{Handle, Id, RuntimeFlavor};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::batcher::{Request, Unbatched, run_batch};
use super::pool::{MAX_IDLE_TIME, Pool};
use crate::backend::sql::dialect::table::{TableClient, TableDialect};
use crate::backend::timeout::with_timeout;
use crate::runtime::thread;
use crate::types::error::Result;

/// The connection is opened after this many lone requests, so that a short program does not pay for it.
const REQUESTS_BEFORE_OPENING: usize = 16;

pub(super) struct CallerConnection<D: TableDialect> {
    pool: Arc<Pool<D>>,
    slot: Arc<Mutex<Option<Idle<D>>>>,
    /// Each request in flight has a clone, so that they can be counted.
    in_flight: Arc<()>,
    /// The lone requests that found no connection. It needs no ordering.
    misses: AtomicUsize,
}

struct Idle<D: TableDialect> {
    client: D::Client,
    runtime: Id,
    /// The pool's count from before it was opened. It is closed with the pool's idle connections.
    failures: u64,
    used_at: Instant,
}

impl<D: TableDialect> CallerConnection<D> {
    pub(super) fn new(pool: Arc<Pool<D>>) -> Result<Arc<Self>> {
        let slot = Arc::default();
        thread::runtime()?.spawn(Self::close_if_unused(Arc::downgrade(&slot)));
        Ok(Arc::new(Self {
            pool,
            slot,
            in_flight: Arc::default(),
            misses: AtomicUsize::new(0),
        }))
    }

    async fn open(pool: Arc<Pool<D>>, mut slot: OwnedMutexGuard<Option<Idle<D>>>) -> Result<()> {
        let failures = pool.failures();
        let mut client = pool.connect().await?;
        with_timeout(pool.request_timeout, D::STORE, client.prepare(&pool.table)).await?;
        *slot = Some(Idle {
            client,
            runtime: Handle::current().id(),
            failures,
            used_at: Instant::now(),
        });
        Ok(())
    }

    async fn close_if_unused(slot: Weak<Mutex<Option<Idle<D>>>>) {
        loop {
            tokio::time::sleep(MAX_IDLE_TIME).await;
            let Some(slot) = slot.upgrade() else { return };
            if let Ok(mut slot) = slot.try_lock() {
                slot.take_if(|idle| idle.used_at.elapsed() >= MAX_IDLE_TIME);
            }
        }
    }
}

impl<D: TableDialect, R: Request> Unbatched<R> for CallerConnection<D> {
    fn count_request(&self) -> Arc<()> {
        self.in_flight.clone()
    }

    fn try_run<'a>(&'a self, request: &'a R) -> Option<BoxFuture<'a, Result<Vec<R::Output>>>> {
        let is_alone = Arc::strong_count(&self.in_flight) == 2;
        let runtime = Handle::try_current().ok();
        let runtime =
            runtime.filter(|it| is_alone && it.runtime_flavor() == RuntimeFlavor::MultiThread)?;
        let mut slot = self.slot.clone().try_lock_owned().ok()?;
        slot.take_if(|idle| idle.failures != self.pool.failures() || idle.client.is_closed());
        if slot.is_none() {
            let misses = self.misses.fetch_add(1, Ordering::Relaxed) + 1;
            if misses.is_multiple_of(REQUESTS_BEFORE_OPENING) {
                runtime.spawn(Self::open(self.pool.clone(), slot));
            }
            return None;
        }
        let mut idle = slot.take_if(|idle| idle.runtime == runtime.id())?;
        Some(Box::pin(async move {
            let batch = std::slice::from_ref(request);
            let outputs = run_batch(&mut idle.client, &self.pool, batch).await;
            let outputs = outputs.inspect_err(|_| self.pool.close_idle())?;
            idle.used_at = Instant::now();
            *slot = Some(idle);
            Ok(outputs)
        }))
    }
}
