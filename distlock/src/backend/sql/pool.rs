//! The sessions of one `Locker`, and the limit on their number.
//!
//! # Algorithm
//!
//! Sessions are opened when they are first needed, and there are two kinds.
//!
//! - A *multiplexed* session serves all handles at once, and runs only statements that do not
//!   block. Normally there is one. If it stalls, it cannot be closed while it holds locks, so a
//!   second one takes the new requests.
//! - A *dedicated* session serves one claim at a time. It blocks on the server until the lock is
//!   granted, and then holds that lock until the release.
//!
//! # Invariants
//!
//! - The pool has at most [`MAX_MULTIPLEXED`] multiplexed sessions, and at most `connections`
//!   sessions in all.
//! - A dedicated session is given out only while it holds no lock and has no claim, so a wait
//!   never delays the renewal or the release of another lock.
//! - No caller waits for a free session.
//!
//! # Why this is not `deadpool` or `bb8`
//!
//! Those pools lend a connection to one user at a time, and treat all connections as alike. But a
//! lock belongs to the session that acquired it, and must be renewed and released there. Each held
//! lock would have to keep a connection checked out, so the size of the pool would limit the number
//! of locks. Here many locks share one session, and their requests share its statements.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::dialect::{Dialect, with_connect_timeout};
use super::session::{InUseGuard, Session};
use crate::backend::timeout;
use crate::runtime::thread;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;

/// One session for normal use, and one for when the first has stalled.
pub(super) const MAX_MULTIPLEXED: usize = 2;

pub(super) struct Pool<D> {
    dialect: Arc<D>,
    /// The runtime of the background thread, on which the sessions' tasks run.
    runtime: &'static Handle,
    request_timeout: Duration,
    /// Oldest first. The mutex is held from the search for a session until a new one has been
    /// added, so that two callers cannot exceed the limit.
    multiplexed: Mutex<Vec<Arc<Session>>>,
    /// The mutex is held in the same way, and also until the chosen session is marked as in use, so
    /// that two waiters cannot get the same one.
    dedicated: Mutex<Vec<Arc<Session>>>,
    max_dedicated: usize,
}

impl<D: Dialect> Pool<D> {
    /// `connections` must be at least [`MAX_MULTIPLEXED`].
    pub(super) fn new(dialect: D, connections: usize, request_timeout: Duration) -> Result<Self> {
        Ok(Self {
            dialect: Arc::new(dialect),
            runtime: thread::runtime()?,
            request_timeout,
            multiplexed: Mutex::default(),
            dedicated: Mutex::default(),
            max_dedicated: connections - MAX_MULTIPLEXED,
        })
    }

    /// Forgets the closed sessions, and returns the first usable one. If there is none, it opens a
    /// new one, unless there are already `limit`.
    fn find_or_open(
        &self,
        sessions: &mut Vec<Arc<Session>>,
        limit: usize,
        is_usable: impl Fn(&Session) -> bool,
    ) -> Option<Arc<Session>> {
        sessions.retain(|session| !session.is_closed());
        if let Some(session) = sessions.iter().find(|session| is_usable(session)) {
            return Some(session.clone());
        }
        if sessions.len() >= limit {
            return None;
        }
        let session = Session::open(self.runtime, self.dialect.clone(), self.request_timeout);
        let session = Arc::new(session);
        sessions.push(session.clone());
        Some(session)
    }

    /// The first multiplexed session that has not stalled, or the newest if all have.
    fn multiplexed_session(&self) -> Arc<Session> {
        let mut sessions = self.multiplexed.lock();
        let is_responsive = |session: &Session| !session.is_stalled_for(self.request_timeout / 2);
        let found = self.find_or_open(&mut sessions, MAX_MULTIPLEXED, is_responsive);
        found.unwrap_or_else(|| sessions[MAX_MULTIPLEXED - 1].clone())
    }

    /// Sends a request on a multiplexed session, and applies the request timeout.
    pub(super) async fn on_multiplexed<T, Fut>(
        &self,
        request: impl Fn(Arc<Session>) -> Fut,
    ) -> Result<T>
    where
        Fut: Future<Output = Result<T>>,
    {
        let session = self.multiplexed_session();
        if session.identity().is_none() {
            let request = request(session);
            return with_connect_timeout(&*self.dialect, self.request_timeout, request).await;
        }
        self.with_timeout(async {
            match request(session.clone()).await {
                // The server may have closed this connection long ago without our noticing. That
                // does not mean that the server is down, so try once more on another session.
                Err(_) if session.is_closed() => request(self.multiplexed_session()).await,
                result => result,
            }
        })
        .await
    }

    pub(super) async fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        timeout::with_timeout(self.request_timeout, D::STORE, request).await
    }

    /// Examines the server on connections that are not the pool's, so that no lock is at stake.
    pub(super) async fn diagnose(&self) -> Result<Vec<Diagnostic>> {
        let dialect = self.dialect.clone();
        thread::run(async move { dialect.diagnose().await }).await
    }

    /// Reserves a dedicated session until the guard is dropped. It returns `None` if all are in use
    /// and the limit allows no more.
    pub(super) fn reserve_dedicated(&self) -> Option<(Arc<Session>, InUseGuard)> {
        let mut sessions = self.dedicated.lock();
        let session = self.find_or_open(&mut sessions, self.max_dedicated, Session::is_unused)?;
        let in_use = session.mark_in_use();
        Some((session, in_use))
    }

    /// Removes a dedicated session from the pool. It closes when its last `Arc` is dropped.
    pub(super) fn discard(&self, session: &Arc<Session>) {
        let mut sessions = self.dedicated.lock();
        sessions.retain(|other| !Arc::ptr_eq(other, session));
    }

    /// Counts the waiting sessions that are not this pool's, given the server's ids for them.
    pub(super) fn count_other_waiters(&self, session_ids: &[u64]) -> usize {
        let sessions = self.dedicated.lock();
        let is_ours = |id| {
            let mut identities = sessions.iter().filter_map(|session| session.identity());
            identities.any(|identity| identity.id == id)
        };
        session_ids.iter().filter(|&&id| !is_ours(id)).count()
    }
}
