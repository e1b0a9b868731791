//! The task that drives one connection, on the library's thread, where no caller's cancellation
//! interrupts a statement. Whatever has been submitted when it runs goes out as one `SELECT`.
//!
//! Closing a connection frees its locks. So a silent one stays open until no lease counts on it,
//! and on any other end the leases are revoked first.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::claim::{Claim, Standing};
use super::held_locks::Ledger;
use super::request::{Condition, Inbox, Request, Task};
use crate::backend::sql::dialect::{Connection, Dialect, Step};
use crate::types::error::{Error, Result};

/// Requests in one statement.
const BATCH: usize = 128;
/// A session that has had no request for this long, and has no lock, closes.
const IDLE: Duration = Duration::from_secs(60);
/// How often the idle timeout is brought down to what the locks need, and stale grants are freed.
const REVIEW: Duration = Duration::from_millis(250);

pub(crate) async fn run<D: Dialect>(
    dialect: Arc<D>,
    condition: Arc<Condition>,
    inbox: Inbox,
    patience: Duration,
) {
    let connected = timeout(patience, dialect.connect()).await;
    let (connection, identity) = match connected {
        Ok(Ok(connected)) => connected,
        Ok(Err(error)) => return drop(condition.failure.set(error)),
        Err(_) => return drop(condition.failure.set(Error::timed_out(D::STORE, patience))),
    };
    let _ = condition.identity.set(identity);
    let mut driver = Driver::<D> {
        ledger: Ledger::default(),
        connection,
        inbox,
        condition: &condition,
        patience,
        timeout: None,
        reviewed: Instant::now(),
    };
    let Err(error) = driver.serve().await;
    let _ = condition.failure.set(error);
}

/// Dropped in this order: the leases are revoked, the socket closes, and the callers hear of it.
struct Driver<'a, D: Dialect> {
    ledger: Ledger,
    connection: D::Connection,
    inbox: Inbox,
    condition: &'a Arc<Condition>,
    patience: Duration,
    /// The session's idle timeout in seconds, once it has been set.
    timeout: Option<u64>,
    reviewed: Instant,
}

impl<D: Dialect> Driver<'_, D> {
    async fn serve(&mut self) -> Result<Infallible> {
        let closed = || Error::unavailable(format!("the connection to {} closed", D::STORE));
        let mut used = Instant::now();
        loop {
            if self.inbox.backlog.is_empty() {
                let third = self.timeout.map_or(IDLE, Duration::from_secs).min(IDLE) / 3;
                let pulse = (!self.ledger.is_empty()).then_some(D::PULSE);
                tokio::select! {
                    request = self.inbox.receiver.recv() => {
                        self.inbox.admit(request.ok_or_else(closed)?);
                    }
                    () = self.connection.closed() => return Err(closed()),
                    () = sleep(pulse.map_or(third, |pulse| pulse.min(third))) => {
                        if used.elapsed() > IDLE && self.condition.is_vacant() {
                            return Err(closed());
                        }
                        self.run_batch().await?;
                        continue;
                    }
                }
            }
            while self.inbox.backlog.len() < BATCH
                && let Ok(request) = self.inbox.receiver.try_recv()
            {
                self.inbox.admit(request);
            }
            self.run_next().await?;
            used = Instant::now();
        }
    }

    /// Runs a statement for as long as anyone needs the session, and at least the request timeout.
    /// The outer error is for giving up.
    async fn attend<T>(
        &mut self,
        statement: impl AsyncFnOnce(&mut D::Connection) -> Result<T>,
    ) -> Result<Result<T>> {
        let (ledger, first) = (&self.ledger, self.inbox.backlog.front());
        let waiter = match first {
            Some(Request::Batched(Task::Take(claim), _)) if claim.blocks => Some(claim.clone()),
            _ => None,
        };
        let waits = |claim: &Arc<Claim>| claim.standing() == Standing::Asking;
        let patience = self.patience;
        let give_up = async {
            sleep(patience).await;
            while ledger.is_relied_on() || waiter.as_ref().is_some_and(waits) {
                sleep(REVIEW).await;
            }
        };
        *self.condition.silent_since.lock() = Some(Instant::now());
        let outcome = tokio::select! {
            biased;
            outcome = statement(&mut self.connection) => outcome,
            () = give_up => return Err(Error::timed_out(D::STORE, patience)),
        };
        *self.condition.silent_since.lock() = None;
        Ok(outcome)
    }

    /// For a statement that takes no lock. If it fails, a ping tells whether the session has too.
    async fn aside<T>(
        &mut self,
        statement: impl AsyncFnOnce(&mut D::Connection) -> Result<T>,
    ) -> Result<Result<T>> {
        let outcome = self.attend(statement).await?;
        if outcome.is_err() {
            self.attend(async |it| it.run(&[]).await).await??;
        }
        Ok(outcome)
    }

    /// A request stays in the backlog until it is answered, so that it fails with the session.
    async fn run_next(&mut self) -> Result<()> {
        match self.inbox.backlog.front() {
            Some(&Request::Inspect(name, _)) => {
                let seen = self.aside(async |it| it.inspect(name).await).await?;
                if let Some(Request::Inspect(_, answer)) = self.inbox.backlog.pop_front() {
                    let _ = answer.send(seen);
                }
            }
            Some(&Request::End(other, _)) => {
                let ended = self.aside(async |it| it.end(other).await).await?;
                if let Some(Request::End(_, answer)) = self.inbox.backlog.pop_front() {
                    let _ = answer.send(ended);
                }
            }
            _ => self.run_batch().await?,
        }
        Ok(())
    }

    /// A step or none for each of the first requests, and the idle timeout that they need.
    fn plan(&mut self) -> (Vec<Option<Step>>, Option<u64>) {
        let (mut names, mut plan, mut needed) = (HashSet::new(), Vec::new(), None);
        for request in &self.inbox.backlog {
            let Request::Batched(task, _) = request else {
                break;
            };
            plan.push(match task {
                // Its step depends on the answer to the earlier one.
                Task::Take(claim) | Task::Free { claim, .. } if !names.insert(claim.lock.name) => {
                    break;
                }
                // What has been asked before it must not wait with it.
                Task::Take(claim) if claim.blocks && !plan.is_empty() => break,
                Task::Take(claim) => {
                    needed = needed.max(Some(claim.timeout));
                    self.ledger.plan(claim)
                }
                Task::Free { claim, .. } => self.ledger.remove(claim),
                Task::Clock(_) => Some(Step::Clock),
                Task::Ping => None,
            });
        }
        if !self.ledger.is_empty() && self.reviewed.elapsed() < REVIEW {
            return (plan, needed.max(self.timeout));
        }
        self.reviewed = Instant::now();
        for claim in self.ledger.claims().filter(|it| it.end_if_uncollected()) {
            let (claim, _booking) = (claim.clone(), self.condition.book());
            let free = Request::Batched(Task::Free { claim, _booking }, oneshot::channel().0);
            self.inbox.backlog.push_back(free);
        }
        (plan, needed.max(self.ledger.longest_timeout()))
    }

    async fn run_batch(&mut self) -> Result<()> {
        let (plan, needed) = self.plan();
        if let Some(seconds) = needed.filter(|_| needed != self.timeout) {
            (self.attend(async |it| it.set_timeout(seconds).await)).await??;
            self.timeout = needed;
        }
        let steps: Vec<_> = plan.iter().flatten().copied().collect();
        let outcome = self.attend(async |it| it.run(&steps).await).await?;
        if let Err(error) = &outcome {
            // A statement that is cancelled or times out keeps the locks that it had got by then.
            let undo: Vec<_> = steps.iter().filter_map(Step::undo).collect();
            let undone = self.attend(async |it| it.run(&undo).await).await?;
            undone.map_err(|_| error.clone())?;
        }

        let mut numbers = outcome.as_ref().map(|numbers| numbers.iter().copied());
        let mut fenced = Vec::new();
        for (request, step) in self.inbox.backlog.drain(..plan.len()).zip(plan) {
            let Request::Batched(task, answer) = request else {
                continue;
            };
            let number = match &mut numbers {
                Ok(numbers) => Ok(step.and_then(|_| numbers.next()).unwrap_or(0)),
                Err(_) if matches!(task, Task::Free { .. } | Task::Ping) => Ok(0),
                Err(error) => Err((*error).clone()),
            };
            match task {
                Task::Take(claim) if matches!(number, Ok(1)) => self.ledger.add(&claim),
                Task::Take(claim) => drop(claim.end()),
                Task::Clock(name) => fenced.push(name),
                // Its booking ends before its caller goes on.
                task => drop(task),
            }
            let _ = answer.send(number);
        }
        for name in fenced {
            self.inbox.admit_next_fence(name);
        }
        Ok(())
    }
}
