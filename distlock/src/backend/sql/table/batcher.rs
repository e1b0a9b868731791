//! Sends the requests of many callers in one statement.
//!
//! # Algorithm
//!
//! A task on the background thread takes all the requests that are queued, and sends them as one batch.
//! The requests that arrive meanwhile form the next batch, so a lone request is sent at once. If a batch
//! has no reply after [`STALL`], the next is sent beside it on another connection.
//!
//! A batch is repeated after a deadlock or a serialization failure. If it fails otherwise on a connection
//! that had been idle, it is sent once more on a new one, since the old one may have broken long before.
//!
//! # Invariants
//!
//! - Every request gets a reply within a few request timeouts.
//! - A reply says truly whether the request was part of a statement that got no answer. The database
//!   may have run such a statement, or may still run it.
//! - Batches can reach the database in any order, so no request may rely on an earlier one that has
//!   not been answered.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};

use super::pool::{Pool, Priority};
use crate::backend::sql::dialect::table::{TableClient, TableDialect};
use crate::backend::timeout::with_timeout;
use crate::runtime::backoff::backoff;
use crate::runtime::thread;
use crate::runtime::timeout::sleep;
use crate::types::error::{Error, Result};

const STALL: Duration = Duration::from_millis(100);
const MAX_CONFLICT_PAUSE: Duration = Duration::from_millis(20);

/// A batch is full at this many requests, or at this many bytes. The second limit keeps a statement
/// well below MySQL's `max_allowed_packet`.
const MAX_REQUESTS: usize = 512;
const MAX_BYTES: usize = 256 << 10;

/// Something to ask of the database that can share a statement with others of its type.
pub(super) trait Request: Sized + Send + Sync + 'static {
    type Output: Send;

    /// About how many bytes it adds to the statement, if that can be many.
    fn size(&self) -> usize {
        0
    }

    /// Runs a batch, and returns an output for each request in order. It must be safe to run twice.
    fn run<D: TableDialect>(
        client: &mut D::Client,
        pool: &Pool<D>,
        batch: &[Self],
    ) -> impl Future<Output = Result<Vec<Self::Output>>> + Send;
}

pub(super) struct Reply<T> {
    pub(super) result: Result<T>,
    /// Whether the request was sent at least once without an answer.
    pub(super) was_unanswered: bool,
}

type Queued<R> = (R, oneshot::Sender<Reply<<R as Request>::Output>>);

/// A faster way for a request that has no other beside it.
pub(super) trait Unbatched<R: Request>: Send + Sync {
    /// Counts a request as in flight, however it is sent, until the result is dropped.
    fn count_request(&self) -> Arc<()>;

    /// Returns `None` if the request should go in a batch.
    fn try_run<'a>(&'a self, request: &'a R) -> Option<BoxFuture<'a, Result<Vec<R::Output>>>>;
}

/// Its task ends when this is dropped and the queue is empty.
pub(super) struct Batcher<R: Request> {
    queue: mpsc::UnboundedSender<Queued<R>>,
    unbatched: Option<Arc<dyn Unbatched<R>>>,
}

impl<R: Request> Batcher<R> {
    pub(super) fn new<D: TableDialect>(pool: &Arc<Pool<D>>, priority: Priority) -> Result<Self> {
        let (sender, queue) = mpsc::unbounded_channel();
        thread::runtime()?.spawn(form_batches(pool.clone(), priority, queue));
        Ok(Self {
            queue: sender,
            unbatched: None,
        })
    }

    pub(super) fn or_unbatched(
        mut self,
        unbatched: Option<Arc<impl Unbatched<R> + 'static>>,
    ) -> Self {
        self.unbatched = unbatched.map(|it| it as _);
        self
    }

    /// If the future is dropped, the request may or may not be sent.
    pub(super) async fn send(&self, request: R) -> Reply<R::Output> {
        let _in_flight = self.unbatched.as_ref().map(|it| it.count_request());
        let mut was_unanswered = false;
        if let Some(running) = self.unbatched.as_ref().and_then(|it| it.try_run(&request)) {
            match running.await.ok().and_then(|mut outputs| outputs.pop()) {
                Some(output) => {
                    return Reply {
                        result: Ok(output),
                        was_unanswered,
                    };
                }
                None => was_unanswered = true,
            }
        }
        let (sender, reply) = oneshot::channel();
        let _ = self.queue.send((request, sender));
        let mut reply = reply.await.unwrap_or_else(|_| Reply {
            result: Err(Error::unavailable("the lease thread failed")),
            was_unanswered: true,
        });
        reply.was_unanswered |= was_unanswered;
        reply
    }
}

async fn form_batches<D: TableDialect, R: Request>(
    pool: Arc<Pool<D>>,
    priority: Priority,
    mut queue: mpsc::UnboundedReceiver<Queued<R>>,
) {
    while let Some(first) = queue.recv().await {
        let mut bytes = first.0.size();
        let mut batch = vec![first];
        while batch.len() < MAX_REQUESTS
            && bytes < MAX_BYTES
            && let Ok(next) = queue.try_recv()
        {
            bytes += next.0.size();
            batch.push(next);
        }
        let running = tokio::spawn(send_batch(pool.clone(), priority, batch));
        let _ = tokio::time::timeout(STALL, running).await;
    }
}

async fn send_batch<D: TableDialect, R: Request>(
    pool: Arc<Pool<D>>,
    priority: Priority,
    mut batch: Vec<Queued<R>>,
) {
    let mut was_unanswered = false;
    let result = loop {
        let mut lent = match pool.lend(priority).await {
            Ok(lent) => lent,
            Err(error) => break Err(error),
        };
        // Callers may have given up while the connection was being opened.
        batch.retain(|(_, caller)| !caller.is_closed());
        if batch.is_empty() {
            return pool.give_back(lent);
        }
        let (requests, callers): (Vec<R>, Vec<_>) = batch.into_iter().unzip();
        let result = run_batch(&mut lent.client, &pool, &requests).await;
        batch = requests.into_iter().zip(callers).collect();
        match result {
            Ok(outputs) => {
                pool.give_back(lent);
                break Ok(outputs);
            }
            Err(error) => {
                pool.close_idle();
                let is_repeated = lent.was_idle && error.is_transient() && !was_unanswered;
                was_unanswered = true;
                if !is_repeated {
                    break Err(error);
                }
            }
        }
    };
    let results = match result {
        Ok(outputs) => Vec::from_iter(outputs.into_iter().map(Ok)),
        Err(error) => Vec::from_iter(batch.iter().map(|_| Err(error.clone()))),
    };
    for ((_, caller), result) in batch.into_iter().zip(results) {
        let _ = caller.send(Reply {
            result,
            was_unanswered,
        });
    }
}

/// Runs a batch on one connection, repeats it after each conflict, and applies the request timeout.
pub(super) async fn run_batch<D: TableDialect, R: Request>(
    client: &mut D::Client,
    pool: &Pool<D>,
    batch: &[R],
) -> Result<Vec<R::Output>> {
    with_timeout(pool.request_timeout, D::STORE, async {
        let mut pauses = None;
        loop {
            let result = R::run(client, pool, batch).await;
            if result.is_ok() || !client.had_conflict() {
                return result;
            }
            let pauses = pauses.get_or_insert_with(|| backoff(MAX_CONFLICT_PAUSE));
            sleep(pauses.next().unwrap_or_default()).await;
        }
    })
    .await
}
