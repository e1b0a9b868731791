//! The task that owns one connection. It runs on the background thread, so a caller that is
//! cancelled never interrupts a statement.
//!
//! # Algorithm
//!
//! The task connects, and then repeats these steps.
//!
//! 1. It takes the requests that have arrived. If they may exceed the limit on locks, it asks the
//!    server how many are in use (`lock_limit.rs`).
//! 2. It plans one `SELECT` with a column for each request that needs one. If none arrives for a
//!    while, it plans an empty one to keep the session alive.
//! 3. It sets the session's idle timeout, if the locks need a different one.
//! 4. It runs the statement, records the results in [`HeldLocks`], and replies to the requests.
//!
//! # Invariants
//!
//! - The idle timeout is at least the `ttl` of every claim that holds a lock. It is raised before
//!   the statement that acquires the lock.
//! - Between batches, [`HeldLocks`] lists exactly the locks that the session holds for its claims.
//!   After a failed statement the task unlocks whatever that may have acquired. If that fails too,
//!   the session ends.
//! - No request is received while a batch runs, so each ping is answered by a statement that was sent
//!   after it.
//! - Closing the connection frees its locks at once. So the task never gives up on a stalled
//!   statement while a claim is held. If the session ends for another reason, the holders are told
//!   before the task closes the socket.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::sleep;

use super::claim::{Claim, ClaimKind, ClaimState};
use super::held_locks::HeldLocks;
use super::lock_limit::LockLimit;
use super::request::{Operation, Request, RequestQueue};
use super::state::SessionState;
use crate::backend::sql::dialect::{Connection, Dialect, Step, with_connect_timeout};
use crate::types::error::{Error, Result};

/// The most requests that share one statement, apart from pings.
const MAX_BATCH: usize = 128;

/// An unused session closes when it has had no request for this long.
const CLOSE_AFTER_IDLE: Duration = Duration::from_secs(60);

/// The least time between two scans of all the held locks. A scan frees unused grants, lowers the
/// idle timeout, or checks whether a stalled session is still needed.
const SCAN_INTERVAL: Duration = Duration::from_millis(250);

/// Connects and serves requests until the session ends, and then records why it did.
pub(super) async fn run<D: Dialect>(
    dialect: Arc<D>,
    state: Arc<SessionState>,
    queue: RequestQueue,
    request_timeout: Duration,
) {
    let connected = with_connect_timeout(&*dialect, request_timeout, dialect.connect()).await;
    let (connection, identity) = match connected {
        Ok(connected) => connected,
        Err(error) => return drop(state.failure.set(error)),
    };
    let _ = state.identity.set(identity);
    let mut task = SessionTask::<D> {
        held_locks: HeldLocks::default(),
        connection,
        queue,
        lock_limit: LockLimit::default(),
        state: &state,
        request_timeout,
        idle_timeout_secs: None,
        last_scan: Instant::now(),
    };
    let Err(error) = task.serve().await;
    let _ = state.failure.set(error);
}

/// The order of the first three fields matters, because they are dropped in it: the holders are
/// told of their loss, then the socket closes, and then the remaining requests fail.
struct SessionTask<'a, D: Dialect> {
    held_locks: HeldLocks,
    connection: D::Connection,
    queue: RequestQueue,
    lock_limit: LockLimit,
    state: &'a Arc<SessionState>,
    request_timeout: Duration,
    /// The session's idle timeout on the server, once the task has set it.
    idle_timeout_secs: Option<u64>,
    /// When `plan_batch` last scanned the held locks.
    last_scan: Instant,
}

/// The plan for one statement.
struct Batch {
    /// One entry for each request that the statement serves, from the front of the backlog.
    plans: Vec<Plan>,
    /// The idle timeout that the session must have first, or `None` if any will do.
    idle_timeout_secs: Option<u64>,
}

/// What a batch does for one request.
#[derive(Clone, Copy)]
enum Plan {
    Run(Step),
    /// The request needs no column.
    Skip,
    /// The request is an acquire, and this limit on locks is reached.
    Refuse(usize),
}

impl Plan {
    fn step(&self) -> Option<Step> {
        match *self {
            Self::Run(step) => Some(step),
            Self::Skip | Self::Refuse(_) => None,
        }
    }
}

impl<D: Dialect> SessionTask<'_, D> {
    /// Returns only when the session must end.
    async fn serve(&mut self) -> Result<Infallible> {
        let closed = || Error::unavailable(format!("the connection to {} closed", D::STORE));
        let mut last_request = Instant::now();
        loop {
            if self.queue.backlog.is_empty() {
                let keepalive = self.keepalive_interval();
                tokio::select! {
                    request = self.queue.receiver.recv() => {
                        self.queue.push(request.ok_or_else(closed)?);
                    }
                    () = self.connection.closed() => return Err(closed()),
                    () = sleep(keepalive) => {
                        if last_request.elapsed() > CLOSE_AFTER_IDLE && self.state.is_unused() {
                            return Err(closed());
                        }
                        self.run_batch().await?;
                        continue;
                    }
                }
            }
            while let Ok(request) = self.queue.receiver.try_recv() {
                self.queue.push(request);
            }
            self.run_next().await?;
            last_request = Instant::now();
        }
    }

    /// How long the task waits for a request before it pings the server. It is at most a third of
    /// the idle timeout, so that the server does not end the session.
    fn keepalive_interval(&self) -> Duration {
        let idle_timeout = (self.idle_timeout_secs).map_or(CLOSE_AFTER_IDLE, Duration::from_secs);
        let interval = idle_timeout.min(CLOSE_AFTER_IDLE) / 3;
        match self.held_locks.is_empty() {
            true => interval,
            false => interval.min(D::KEEPALIVE),
        }
    }

    /// Runs the request or the batch at the front of the backlog. A request stays there until it
    /// gets its reply, so that it fails with the session if the session ends first.
    async fn run_next(&mut self) -> Result<()> {
        // These two do not check the session as a batch does, so they cannot answer a ping.
        let front = self.queue.backlog.front();
        if matches!(front, Some(Request::Inspect(..) | Request::Terminate(..)))
            && !self.queue.pings.is_empty()
        {
            self.run_batch().await?;
        }
        match self.queue.backlog.front() {
            Some(&Request::Inspect(name, _)) => {
                let result = self.execute_non_locking(async |it| it.inspect(name).await);
                let result = result.await?;
                if let Some(Request::Inspect(_, reply)) = self.queue.backlog.pop_front() {
                    let _ = reply.send(result);
                }
            }
            Some(&Request::Terminate(other, _)) => {
                let result = self.execute_non_locking(async |it| it.terminate(other).await);
                let result = result.await?;
                if let Some(Request::Terminate(_, reply)) = self.queue.backlog.pop_front() {
                    let _ = reply.send(result);
                }
            }
            _ => self.run_batch().await?,
        }
        Ok(())
    }

    /// Runs one statement for the batched requests at the front of the backlog, or a ping if there
    /// are none. An error means that the session must end.
    async fn run_batch(&mut self) -> Result<()> {
        self.update_lock_limit().await?;
        let batch = self.plan_batch();
        if let Some(seconds) = batch.idle_timeout_secs
            && self.idle_timeout_secs != Some(seconds)
        {
            self.execute(async |it| it.set_idle_timeout(seconds).await)
                .await??;
            self.idle_timeout_secs = Some(seconds);
        }
        let steps: Vec<_> = batch.plans.iter().filter_map(Plan::step).collect();
        let result = self.execute(async |it| it.run(&steps).await).await?;
        let (values, failure) = match result {
            Ok(values) => (values, None),
            Err(error) => (self.clean_up(&steps, &error).await?, Some(error)),
        };
        self.finish_batch(batch, values, failure);
        Ok(())
    }

    /// Follows a statement that has failed with `error`, and returns a value for each of its steps.
    ///
    /// If the server cancels a statement, times it out or runs out of room for locks, the session keeps
    /// the locks that the statement had acquired by then, and those that it had not yet unlocked.
    async fn clean_up(&mut self, steps: &[Step], error: &Error) -> Result<Vec<u64>> {
        let cleanup: Vec<_> = steps.iter().map(Step::cleanup).collect();
        let values = self.execute(async |it| it.run(&cleanup).await).await?;
        let values = values.map_err(|_| error.clone())?;
        for step in cleanup {
            self.held_locks.record_extra_readers(step);
        }
        Ok(values)
    }

    /// Reads how many locks are in use, if the acquires of the next batch depend on that.
    async fn update_lock_limit(&mut self) -> Result<()> {
        let is_acquire = |request: &&Request| {
            matches!(request, Request::Batched(Operation::Acquire(claim), _)
                if self.held_locks.acquire_step(claim).is_some())
        };
        let next = self.queue.backlog.iter().take(MAX_BATCH);
        let (held, wanted) = (self.held_locks.count(), next.filter(is_acquire).count());
        if self.lock_limit.needs_usage(held, wanted) {
            let usage = self.execute(async |it| Ok(it.lock_usage(held).await));
            let usage = usage.await??;
            self.lock_limit.record_usage(usage, held, wanted);
        }
        Ok(())
    }

    /// Plans a statement for as many requests as can share one. The claims that it releases leave
    /// `held_locks` now.
    fn plan_batch(&mut self) -> Batch {
        let (mut names, mut plans, mut max_ttl_secs) = (HashSet::new(), Vec::new(), None);
        let mut acquires = 0;
        for request in self.queue.backlog.iter().take(MAX_BATCH) {
            let Request::Batched(operation, _) = request else {
                break;
            };
            let is_first = plans.is_empty() && self.queue.pings.is_empty();
            plans.push(match operation {
                // The step for a second request on one lock depends on the result of the first.
                Operation::Acquire(claim) | Operation::Release { claim, .. }
                    if !names.insert(claim.lock.name) =>
                {
                    break;
                }
                // The earlier requests must not be held up by a step that blocks.
                Operation::Acquire(claim) if claim.kind == ClaimKind::Wait && !is_first => {
                    break;
                }
                Operation::Acquire(claim) => {
                    let limit = self.lock_limit.reached(self.held_locks.count() + acquires);
                    match (self.held_locks.acquire_step(claim), limit) {
                        (None, _) => Plan::Skip,
                        (Some(_), Some(limit)) => Plan::Refuse(limit),
                        (Some(step), None) => {
                            acquires += 1;
                            max_ttl_secs = max_ttl_secs.max(Some(claim.ttl_secs));
                            Plan::Run(step)
                        }
                    }
                }
                Operation::Release { claim, .. } => {
                    self.held_locks.remove(claim).map_or(Plan::Skip, Plan::Run)
                }
                Operation::Fence(_) => Plan::Run(Step::ReadClock),
            });
        }

        // Between scans, the current timeout stands in for what the held locks need. It is never
        // too short for them.
        let mut needed_by_held_locks = self.idle_timeout_secs;
        if self.held_locks.is_empty() || self.last_scan.elapsed() >= SCAN_INTERVAL {
            self.last_scan = Instant::now();
            self.release_unused_grants();
            needed_by_held_locks = self.held_locks.max_ttl_secs();
        }
        Batch {
            plans,
            idle_timeout_secs: max_ttl_secs.max(needed_by_held_locks),
        }
    }

    /// Queues a release for each claim that [`Claim::end_if_unused`] ends.
    fn release_unused_grants(&mut self) {
        for claim in self.held_locks.claims().filter(|it| it.end_if_unused()) {
            let release = Operation::Release {
                claim: claim.clone(),
                _in_use: self.state.mark_in_use(),
            };
            let (reply, _) = oneshot::channel();
            let request = Request::Batched(release, reply);
            self.queue.backlog.push_back(request);
        }
    }

    /// Grants or ends the claims of a batch that has run, and replies to its requests. `values` has
    /// the value of each column. After a `failure` those are from the cleanup, which has served every
    /// request but the acquires.
    fn finish_batch(&mut self, batch: Batch, values: Vec<u64>, failure: Option<Error>) {
        let mut values = values.into_iter();
        let mut fenced = Vec::new();
        let requests = self.queue.backlog.drain(..batch.plans.len());
        for (request, plan) in requests.zip(batch.plans) {
            let Request::Batched(operation, reply) = request else {
                continue;
            };
            let column = plan.step().and_then(|_| values.next()).unwrap_or(0);
            let value = match (plan, &operation, &failure) {
                (Plan::Refuse(limit), ..) => Err(D::lock_limit_error(limit)),
                (Plan::Run(_), Operation::Acquire(_), Some(error)) => Err(error.clone()),
                _ => Ok(column),
            };
            if let (Plan::Run(step), Ok(1), None) = (plan, &value, &failure) {
                self.held_locks.record_extra_readers(step);
            }
            match operation {
                Operation::Acquire(claim) if matches!(value, Ok(1)) => self.held_locks.add(&claim),
                Operation::Acquire(claim) => drop(claim.end()),
                Operation::Fence(name) => fenced.push(name),
                // A release drops its guard before the reply, so that its caller can reserve this
                // session again at once.
                operation => drop(operation),
            }
            let _ = reply.send(value);
        }
        for name in fenced {
            self.queue.push_next_fence(name);
        }
        for ping in self.queue.pings.drain(..) {
            let _ = ping.send(Ok(()));
        }
    }

    /// Runs a statement. It waits for as long as a claim holds a lock on this session, then for the
    /// request timeout, and then for as long as a claim waits for a lock. In that order, the release
    /// of the last holder also has the whole request timeout to get its reply.
    ///
    /// The inner result is the statement's own. The outer error means that the task gave up
    /// waiting, and that the session must end.
    async fn execute<T>(
        &mut self,
        statement: impl AsyncFnOnce(&mut D::Connection) -> Result<T>,
    ) -> Result<Result<T>> {
        let waiter = match self.queue.backlog.front() {
            Some(Request::Batched(Operation::Acquire(claim), _)) => Some(claim),
            _ => None,
        };
        let is_waiting = |claim: &Arc<Claim>| {
            claim.kind == ClaimKind::Wait && claim.state() == ClaimState::Pending
        };
        let (held_locks, request_timeout) = (&self.held_locks, self.request_timeout);
        let give_up = async {
            while !held_locks.is_empty() {
                // Most statements end during the first pause, and so do not pay for a scan.
                sleep(SCAN_INTERVAL).await;
                if !held_locks.has_holder() {
                    break;
                }
            }
            sleep(request_timeout).await;
            while waiter.is_some_and(is_waiting) {
                sleep(SCAN_INTERVAL).await;
            }
        };
        *self.state.statement_sent.lock() = Some(Instant::now());
        let result = tokio::select! {
            biased;
            result = statement(&mut self.connection) => result,
            () = give_up => {
                self.state.has_timed_out.store(true, SeqCst);
                return Err(Error::timed_out(D::STORE, request_timeout));
            }
        };
        *self.state.statement_sent.lock() = None;
        Ok(result)
    }

    /// Like [`Self::execute`], for a statement that acquires and frees no lock. If it fails, a ping
    /// tells whether the session has failed too.
    async fn execute_non_locking<T>(
        &mut self,
        statement: impl AsyncFnOnce(&mut D::Connection) -> Result<T>,
    ) -> Result<Result<T>> {
        let result = self.execute(statement).await?;
        if result.is_err() {
            self.execute(async |it| it.run(&[]).await).await??;
        }
        Ok(result)
    }
}
