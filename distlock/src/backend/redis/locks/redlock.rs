//! `redlock://`: a lock is held where a majority of independent servers grant it.
//!
//! Each ask is a round under a new token, since the release of a failed round may arrive late and
//! must not undo the next. The lease counts from before the round's first request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;

use super::in_flight::EXIT_DELAY;
use super::native::handle::ScriptTicket;
use super::votes;
use super::votes::{Pending, Votes};
use crate::backend::redis::admin::{doctor, list};
use crate::backend::redis::deployment::Server;
use crate::backend::redis::protocol::keys::Names;
use crate::backend::redis::protocol::op::{Subject, Verb};
use crate::backend::{AcquireResult, Backend, BackendFuture, Capabilities, LockHandle, Validity};
use crate::runtime::backoff::backoff;
use crate::runtime::exit;
use crate::runtime::{thread, timeout};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Status;

/// Rounds in one ask, while the servers are split between contenders and nobody holds the lock.
const ROUNDS: usize = 6;

/// A permit is a numbered seat, which is the last four digits of its token's serial.
const SEATS: u64 = 10_000;

pub(crate) struct Quorum(Arc<Members>);

struct Members {
    servers: Vec<Arc<Server>>,
    names: Arc<Names>,
}

impl Quorum {
    pub(crate) fn new(servers: Vec<Arc<Server>>, names: Arc<Names>) -> Self {
        Self(Arc::new(Members { servers, names }))
    }
}

impl Backend for Quorum {
    fn capabilities(&self) -> Capabilities {
        Capabilities::server(false)
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(async move {
            let servers = &self.0.servers;
            let probes = servers
                .iter()
                .cloned()
                .map(|s| async move { s.ping().await }.boxed());
            let (votes, _) = votes::poll(servers, probes, |votes| votes.carries(|()| true)).await;
            votes
                .carries(|()| true)
                .then_some(())
                .ok_or_else(|| votes.failure())
        })
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        match options.mode {
            Mode::Permits(permits) if u64::from(permits) > SEATS => Err(Error::unsupported(
                &format!("more than {SEATS} permits"),
                "redlock://",
            )),
            _ => (self.0.servers.iter()).try_for_each(|server| server.supports(options)),
        }
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        Arc::new(QuorumTicket {
            members: self.0.clone(),
            key: key.clone(),
            options: *options,
            round: Mutex::default(),
        })
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(self.0.inspect(Verb::Status, key))
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        Box::pin(async move {
            let Members { servers, names } = &*self.0;
            let scans = servers.iter().map(|it| list::keys(it, names, start));
            // Any majority has a server that knows of each held lock.
            let votes = Votes(join_all(scans).await.into_iter().map(Some).collect());
            if !votes.carries(|_| true) {
                return Err(votes.failure());
            }
            let keys = votes.answers().flatten().cloned().collect();
            let held = list::statuses(&keys, |key| self.status(key)).await?;
            Ok(list::drop_data(held, names))
        })
    }

    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            if !list::is_evictable(self.status(key).await?)? {
                return Ok(None);
            }
            self.0.inspect(Verb::Evict, key).await
        })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        Box::pin(async move {
            let Members { servers, names } = &*self.0;
            let diagnose = |server| doctor::diagnose(server, names, doctor::SCRIPTED);
            let unreachable = |error: Error| Diagnostic {
                topic: "server",
                seen: error.to_string(),
                remedy: Some("bring it back, before the quorum loses another".to_owned()),
            };
            let examined = join_all(servers.iter().map(|it| diagnose(&**it))).await;
            let findings = examined.into_iter();
            Ok(findings
                .flat_map(|it| it.unwrap_or_else(|error| vec![unreachable(error)]))
                .collect())
        })
    }
}

impl Members {
    async fn inspect(&self, verb: Verb, key: &str) -> Result<Option<Status>> {
        let asks = self.servers.iter().cloned().map(|server| {
            let (names, key) = (self.names.clone(), key.to_owned());
            async move { server.inspect(verb, &names, &key).await }.boxed()
        });
        let (votes, _) = votes::poll(&self.servers, asks, |_| false).await;
        if votes.blocks(Option::is_none) {
            return Ok(None);
        }
        let support = |status: &&Status| {
            votes.count(|other| other.as_ref().is_some_and(|it| it.holder == status.holder))
        };
        match votes.carries(|_| true) {
            true => Ok(votes.answers().flatten().max_by_key(support).cloned()),
            false => Err(votes.failure()),
        }
    }
}

struct QuorumTicket {
    members: Arc<Members>,
    key: Arc<str>,
    options: LockOptions,
    round: Mutex<Round>,
}

#[derive(Default)]
struct Round {
    /// One for each server, or none.
    handles: Vec<Arc<ScriptTicket>>,
    /// Asks that were not waited for. Dropped, an unsent one would stay unsent.
    stragglers: Option<Pending<AcquireResult>>,
}

fn is_granted(answer: &AcquireResult) -> bool {
    matches!(answer, AcquireResult::Granted(_))
}

impl QuorumTicket {
    async fn poll<T: 'static>(
        &self,
        request: impl Fn(usize, Arc<ScriptTicket>) -> BackendFuture<'static, T>,
        settled: impl Fn(&Votes<T>) -> bool,
    ) -> (Votes<T>, Pending<T>) {
        let handles = self.round.lock().handles.clone();
        let requests = handles
            .into_iter()
            .enumerate()
            .map(|(index, handle)| request(index, handle));
        votes::poll(&self.members.servers, requests, settled).await
    }

    fn begin_round(&self, seat: u64) {
        let Members { servers, names } = &*self.members;
        let serial = names.next_serial() * SEATS + seat;
        let handles = servers.iter().map(|server| {
            let subject = Subject::new(names, &self.key, serial, self.options.mode);
            Arc::new(ScriptTicket::new(server.clone(), subject, &self.options))
        });
        *self.round.lock() = Round {
            handles: handles.collect(),
            stragglers: None,
        };
    }

    async fn acquire(&self, join: bool) -> Result<AcquireResult> {
        let seats = match self.options.mode {
            Mode::Permits(permits) => u64::from(permits),
            _ => 1,
        };
        let mut seat = uuid::Uuid::new_v4().as_u64_pair().1 % seats;
        let mut pauses = backoff(Duration::from_millis(8)).take(ROUNDS - 1);
        loop {
            // What fails here is retried in the background, and cannot touch the new round.
            let _ = self.free(Duration::ZERO).await;
            self.begin_round(seat);
            let sent = Instant::now();
            // Half of an even number can refuse, but it takes a majority to rule out an outage.
            let settled = |votes: &Votes<_>| {
                votes.carries(is_granted)
                    || (votes.blocks(|a| !is_granted(a)) && votes.carries(|_| true))
            };
            let (votes, stragglers) = self.poll(|_, handle| handle.vote(join), settled).await;
            if votes.carries(is_granted) {
                self.round.lock().stragglers = Some(stragglers);
                let lease = self.options.ttl;
                return Ok(AcquireResult::Granted(Validity::Until { sent, lease }));
            }
            drop(stragglers);
            let _ = self.free(Duration::ZERO).await;
            let handles = std::mem::take(&mut self.round.lock().handles);
            if !votes.carries(|_| true) {
                return Err(votes.failure());
            }

            // Each server names the next seat that it has free, so none before the farthest is.
            let free_seats = handles
                .iter()
                .filter_map(|handle| handle.free_seat().map(u64::from));
            let free_seat = free_seats.max_by_key(|free| (free + seats - seat) % seats);
            seat = free_seat.unwrap_or(seat) % seats;

            let holders = || {
                votes.answers().filter_map(|answer| match answer {
                    AcquireResult::Busy { holder, .. } => Some(holder),
                    AcquireResult::Granted(_) => None,
                })
            };
            let support = |holder: &_| holders().filter(|other| *other == holder).count();
            let leader = holders().max_by_key(|holder| support(holder));
            let unheard = votes.0.len() - votes.count(|_| true);
            let is_split = leader.map_or(0, support) + unheard < votes.majority();
            match pauses.next().filter(|_| is_split || free_seat.is_some()) {
                Some(pause) => timeout::sleep(pause).await,
                None => {
                    return Ok(AcquireResult::Busy {
                        holder: leader.cloned().flatten(),
                        retry: None,
                    });
                }
            }
        }
    }

    async fn keep(&self, expiry: Duration) -> Result<bool> {
        let renew =
            |_, handle: Arc<ScriptTicket>| async move { handle.renew(expiry).await }.boxed();
        let (votes, _) = self.poll(renew, |_| false).await;
        if votes.blocks(|ours| !ours) {
            return Ok(false);
        }
        if votes.count(|ours| !ours) == 0 {
            return votes
                .carries(|&ours| ours)
                .then_some(true)
                .ok_or_else(|| votes.failure());
        }
        // The lease is valid and not shown lost, so nobody else has a majority, and taking the key
        // where it is free is safe. Without that, the next server to fail would end the lease.
        let restore = |index: usize, handle: Arc<ScriptTicket>| match &votes.0[index] {
            Some(Ok(false)) => async move { handle.vote_again(expiry).await }.boxed(),
            vote => {
                std::future::ready(vote.clone().unwrap_or_else(|| Err(votes.failure()))).boxed()
            }
        };
        let (restored, _) = self.poll(restore, |_| false).await;
        restored
            .carries(|&ours| ours)
            .then_some(true)
            .ok_or_else(|| restored.failure())
    }

    /// A number that a majority has seen or passed, so that any later majority meets it.
    async fn next_fence(&self) -> Result<Option<u64>> {
        let mut floor = 0;
        for _ in ["read", "write"] {
            let fence = |_, handle: Arc<ScriptTicket>| {
                async move { handle.fence_from(floor).await }.boxed()
            };
            let (votes, _) = self
                .poll(fence, |votes| votes.carries(Option::is_some))
                .await;
            if !votes.carries(Option::is_some) {
                return votes
                    .blocks(Option::is_none)
                    .then_some(None)
                    .ok_or_else(|| votes.failure());
            }
            if floor == 0 {
                floor = votes.answers().flatten().copied().max().unwrap_or(0);
            }
        }
        Ok(Some(floor))
    }

    async fn free(&self, keep: Duration) -> Result<bool> {
        if !self.needs_release() {
            return Ok(false);
        }
        self.round.lock().stragglers = None;
        let release = |_, handle: Arc<ScriptTicket>| {
            let mut last_try = LastTry(Some(handle.clone()), keep);
            async move { handle.release(keep).await.inspect(|_| last_try.cancel()) }.boxed()
        };
        let (votes, mut rest) = self
            .poll(release, |votes| votes.carries(|&ours| ours))
            .await;
        if !rest.is_empty() {
            spawn_release(async move { while rest.next().await.is_some() {} })?;
        }
        match votes.carries(|_| true) {
            true => Ok(!votes.blocks(|ours| !ours)),
            false => Err(votes.failure()),
        }
    }
}

/// Sends one server's release once more, from the library's thread, unless it is cancelled. The
/// quorum moves on without a minority, whose keys would otherwise stay until they expire.
struct LastTry(Option<Arc<ScriptTicket>>, Duration);

impl LastTry {
    fn cancel(&mut self) {
        self.0 = None;
    }
}

impl Drop for LastTry {
    fn drop(&mut self) {
        if let Some(handle) = self.0.take() {
            let keep = self.1;
            let _ = spawn_release(async move { drop(handle.release(keep).await) });
        }
    }
}

/// Finishes a minority's release on the library's thread. The exit of the process waits for it.
fn spawn_release(release: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    let pending = exit::ExitDelay::begin(EXIT_DELAY);
    thread::runtime()?.spawn(async move {
        release.await;
        drop(pending);
    });
    Ok(())
}

impl LockHandle for QuorumTicket {
    fn try_acquire(self: Arc<Self>, join: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire(join).await })
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(self.keep(expiry))
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(self.next_fence())
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move { self.free(keep).await })
    }

    fn needs_release(&self) -> bool {
        self.round
            .lock()
            .handles
            .iter()
            .any(|handle| handle.needs_release())
    }
}
