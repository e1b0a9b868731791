//! The connections of one `Locker`, each of which is lent for one batch at a time.
//!
//! No lock depends on a connection, so one that fails or times out is simply closed. These
//! connections belong to the background thread.
//!
//! # Invariants
//!
//! - At most `connections` are in the pool. One is opened only with a permit and while none is idle, and it
//!   becomes idle before its permit is returned.
//! - Other requests never have all the permits, so one is always left for renewals.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::backend::sql::dialect::table::{Table, TableClient, TableDialect};
use crate::backend::sql::dialect::with_connect_timeout;
use crate::backend::timeout::with_timeout;
use crate::runtime::thread;
use crate::types::error::Result;

/// A connection is closed when it has been idle for between this long and twice as long.
pub(super) const MAX_IDLE_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Priority {
    Renewal,
    Other,
}

pub(super) struct Pool<D: TableDialect> {
    pub(super) dialect: D,
    pub(super) table: Table,
    pub(super) request_timeout: Duration,
    /// Each connection with the time of its last use. The latest is last.
    idle: Mutex<Vec<(D::Client, Instant)>>,
    /// How often [`Self::close_idle`] has been called. It guards no other data, so it needs no ordering.
    failures: AtomicU64,
    permits: Semaphore,
    /// A request that is not a renewal needs one of these too.
    permits_of_others: Semaphore,
}

/// A connection that is in use. Dropping it closes the connection.
pub(super) struct Lent<'a, D: TableDialect> {
    pub(super) client: D::Client,
    /// Whether it had been idle, so that it may have broken without our noticing.
    pub(super) was_idle: bool,
    _permits: [Option<SemaphorePermit<'a>>; 2],
}

impl<D: TableDialect> Pool<D> {
    /// `connections` must be at least 2.
    pub(super) fn new(
        dialect: D,
        table: Table,
        connections: usize,
        request_timeout: Duration,
    ) -> Result<Arc<Self>> {
        let connections = connections.min(Semaphore::MAX_PERMITS);
        let pool = Arc::new(Self {
            dialect,
            table,
            request_timeout,
            idle: Mutex::default(),
            failures: AtomicU64::new(0),
            permits: Semaphore::new(connections),
            permits_of_others: Semaphore::new(connections - 1),
        });
        thread::runtime()?.spawn(Self::close_unused(Arc::downgrade(&pool)));
        Ok(pool)
    }

    /// Lends the connection that was used last, or opens one.
    pub(super) async fn lend(&self, priority: Priority) -> Result<Lent<'_, D>> {
        let permits = async {
            let of_others = match priority {
                Priority::Renewal => None,
                Priority::Other => self.permits_of_others.acquire().await.ok(),
            };
            Ok([of_others, self.permits.acquire().await.ok()])
        };
        let permits = with_timeout(self.request_timeout, D::STORE, permits).await?;
        let idle = self.take_idle();
        let was_idle = idle.is_some();
        let client = match idle {
            Some(client) => client,
            None => self.connect().await?,
        };
        Ok(Lent {
            client,
            was_idle,
            _permits: permits,
        })
    }

    /// Opens a connection on the current runtime, and does not count it.
    pub(super) async fn connect(&self) -> Result<D::Client> {
        let connect = Box::pin(self.dialect.connect_to_table(&self.table));
        with_connect_timeout(&self.dialect, self.request_timeout, connect).await
    }

    pub(super) fn give_back(&self, lent: Lent<'_, D>) {
        self.idle.lock().push((lent.client, Instant::now()));
    }

    /// Closes the idle connections. Whatever has broken one connection has probably broken them too.
    pub(super) fn close_idle(&self) {
        self.failures.fetch_add(1, Ordering::Relaxed);
        self.idle.lock().clear();
    }

    /// A number that changes whenever the idle connections are closed.
    pub(super) fn failures(&self) -> u64 {
        self.failures.load(Ordering::Relaxed)
    }

    fn take_idle(&self) -> Option<D::Client> {
        let mut idle = self.idle.lock();
        std::iter::from_fn(|| idle.pop())
            .find_map(|(mut client, _)| (!client.is_closed()).then_some(client))
    }

    async fn close_unused(pool: Weak<Self>) {
        loop {
            tokio::time::sleep(MAX_IDLE_TIME).await;
            let Some(pool) = pool.upgrade() else { return };
            (pool.idle.lock()).retain(|(_, used_at)| used_at.elapsed() < MAX_IDLE_TIME);
        }
    }
}
