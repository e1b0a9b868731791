//! The sessions of one `Locker`, and the bound on their number.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::dialect::Dialect;
use super::session::Session;
use super::session::request::Booking;
use crate::runtime::{thread, timeout};
use crate::types::error::Result;

/// One common session, and one to go on with while that is silent and still has locks.
pub(super) const COMMON: usize = 2;

pub(super) struct Pool<D> {
    dialect: Arc<D>,
    runtime: &'static Handle,
    patience: Duration,
    common: Mutex<Vec<Arc<Session>>>,
    /// Each serves one claim at a time, from its wait to its release.
    lent: Mutex<Vec<Arc<Session>>>,
    most_lent: usize,
}

impl<D: Dialect> Pool<D> {
    pub(super) fn new(dialect: D, connections: usize, patience: Duration) -> Result<Self> {
        Ok(Self {
            dialect: Arc::new(dialect),
            runtime: thread::runtime()?,
            patience,
            common: Mutex::default(),
            lent: Mutex::default(),
            most_lent: connections - COMMON,
        })
    }

    /// A session that `suits`, or a new one while there are fewer than `most`.
    fn choose(
        &self,
        sessions: &mut Vec<Arc<Session>>,
        most: usize,
        suits: impl Fn(&Session) -> bool,
    ) -> Option<Arc<Session>> {
        sessions.retain(|session| !session.is_closed());
        let found = sessions.iter().find(|session| suits(session)).cloned();
        found.or_else(|| (sessions.len() < most).then(|| self.add_to(sessions)))
    }

    fn add_to(&self, sessions: &mut Vec<Arc<Session>>) -> Arc<Session> {
        let session = Session::open(self.runtime, self.dialect.clone(), self.patience);
        let session = Arc::new(session);
        sessions.push(session.clone());
        session
    }

    fn common(&self) -> Arc<Session> {
        let mut sessions = self.common.lock();
        let answers = |session: &Session| !session.is_silent_for(self.patience / 2);
        let chosen = self.choose(&mut sessions, COMMON, answers);
        chosen.unwrap_or_else(|| sessions[COMMON - 1].clone())
    }

    /// Makes a request of the common session, in bounded time.
    pub(super) async fn on_common<T, Fut>(&self, request: impl Fn(Arc<Session>) -> Fut) -> Result<T>
    where
        Fut: Future<Output = Result<T>>,
    {
        self.in_time(async {
            let session = self.common();
            let was_open = session.identity().is_some();
            match request(session.clone()).await {
                // The server may have closed it long ago.
                Err(_) if was_open && session.is_closed() => request(self.common()).await,
                outcome => outcome,
            }
        })
        .await
    }

    pub(super) async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        timeout::with_timeout(self.patience, D::STORE, request).await
    }

    /// A session with nothing else on it, if the bound allows one.
    pub(super) fn lend(&self) -> Option<(Arc<Session>, Booking)> {
        let mut sessions = self.lent.lock();
        let is_vacant = |session: &Session| session.condition.is_vacant();
        let session = self.choose(&mut sessions, self.most_lent, is_vacant)?;
        let booking = session.condition.book();
        Some((session, booking))
    }

    /// The session closes with its last handle.
    pub(super) fn discard(&self, session: &Arc<Session>) {
        (self.lent.lock()).retain(|other| !Arc::ptr_eq(other, session));
    }

    /// How many of these session ids are not this pool's.
    pub(super) fn count_others(&self, ids: &[u64]) -> usize {
        let sessions = self.lent.lock();
        let own = || sessions.iter().filter_map(|session| session.identity());
        (ids.iter().filter(|&&id| own().all(|own| own.id != id))).count()
    }
}
