//! Acquires, renews and releases one key in the lease table.
//!
//! # Algorithm
//!
//! Each of these appends an operation to the key's log, and learns the result by replaying the log. If
//! another process has compacted the write before it is read, the holder's entry still names it.
//!
//! A waiter has a place in the queue, which expires unless it is refreshed. It polls by reading, and
//! writes only to take the key or to refresh its place.
//!
//! A holder that was alone in the row when it last saw it releases by deleting the row, provided that
//! nothing has been appended since. That takes one statement, where an append takes three.
//!
//! # Invariants
//!
//! - A grant or a renewal counts only if the write that was just sent has caused it. So the lease can be
//!   counted from when that write was sent, and a read that is out of date never grants anything.
//! - If any acquire got no answer, the release also cancels the token. So that acquire takes nothing if
//!   it arrives after the release.
//!
//! `Progress` is under a mutex that is never held across an await.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::requests::{Appended, Delete, Deleted, NextFence, RowKey};
use super::rows::{MIN_CANCEL_DURATION, Rows};
use super::state::{Operation, State, micros};
use super::waiting::Waiting;
use crate::backend::{AcquireResult, BackendFuture, LockHandle, Validity};
use crate::types::error::{Error, Result};
use crate::types::options::LockOptions;
use crate::types::status::Holder;

pub(super) struct TableHandle {
    rows: Arc<Rows>,
    key: Arc<RowKey>,
    options: LockOptions,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// It is replaced only before the grant, and only once it has been cancelled.
    token: Arc<str>,
    /// The acquires that have been started, less those that were answered or never sent.
    unanswered_acquires: usize,
    /// Whether the row may have this token as a holder or a waiter.
    may_have_entry: bool,
    is_granted: bool,
    /// The last version of the row that was seen, if this holder was alone in it.
    sole_version: Option<u64>,
    waiting: Option<Box<Waiting>>,
}

impl TableHandle {
    pub(super) fn new(rows: Arc<Rows>, key: &str, options: LockOptions) -> Self {
        Self {
            key: rows.key(key),
            options,
            progress: Mutex::new(Progress {
                token: rows.new_token(),
                ..Progress::default()
            }),
            rows,
        }
    }

    fn token(&self) -> Arc<str> {
        self.progress.lock().token.clone()
    }

    async fn acquire(&self, enqueue: bool) -> Result<AcquireResult> {
        let mut token = self.token();
        let has_place = (self.progress.lock().waiting.as_ref()).is_some_and(|it| it.has_place());
        if has_place {
            let state = self.rows.read(self.key.id).await?.state;
            if state.position(&token).is_some() && !state.admits(&token, self.options.mode) {
                return Ok(self.busy(&state));
            }
        }

        let (appended, place) = loop {
            let (appended, place) = self.append_acquire(&token, enqueue).await?;
            if !appended.row.state.cancelled.contains_key(&*token) {
                break (appended, place);
            }
            // An earlier acquire was granted without our learning of it, and then force-released.
            token = self.rows.new_token();
            self.progress.lock().token = token.clone();
        };
        let row = &appended.row;
        let clean_up = self.rows.clean_up(self.key.id, row);
        if appended.has_extended(&token) {
            let mut progress = self.progress.lock();
            (progress.is_granted, progress.waiting) = (true, None);
            progress.sole_version = (row.state.len() == 1).then_some(row.version);
            let (sent, lease) = (row.sent, self.options.ttl);
            return Ok(AcquireResult::Granted(Validity::Until { sent, lease }));
        }
        if row.state.position(&token).is_some() {
            let mut progress = self.progress.lock();
            let waiting =
                (progress.waiting).get_or_insert_with(|| Waiting::new(&self.rows.waiting));
            waiting.on_place_refreshed(row.sent, place);
        } else {
            clean_up.await;
        }
        Ok(self.busy(&row.state))
    }

    /// It also returns for how long the write keeps a place in the queue.
    async fn append_acquire(
        &self,
        token: &Arc<str>,
        enqueue: bool,
    ) -> Result<(Appended, Duration)> {
        let (place, arrived) = {
            let mut progress = self.progress.lock();
            progress.unanswered_acquires += 1;
            Waiting::place_to_request(progress.waiting.as_deref())
        };
        let place = if enqueue { place } else { Duration::ZERO };
        let acquire = Operation::Acquire {
            mode: self.options.mode,
            lease: micros(self.options.initial_expiry()),
            place: micros(place),
            arrived,
            process: Holder::this_process().clone(),
        };
        let operations = vec![(token.clone(), acquire)];
        let reply = self.rows.append(&self.key, operations).await;

        let mut progress = self.progress.lock();
        progress.unanswered_acquires -= usize::from(!reply.was_unanswered);
        let appended = reply.result?;
        let state = &appended.row.state;
        progress.may_have_entry = appended.result != Some(false)
            || state.holders.contains_key(&**token)
            || state.position(token).is_some();
        Ok((appended, place))
    }

    fn busy(&self, state: &State) -> AcquireResult {
        let Progress { token, waiting, .. } = &mut *self.progress.lock();
        AcquireResult::Busy {
            holder: state.holders.values().next().map(|it| it.process.clone()),
            retry: waiting.as_mut().map(|it| it.next_pause(state, token)),
        }
    }

    async fn extend(&self, lease: Duration) -> Result<bool> {
        let (token, lease) = (self.token(), micros(lease));
        // The result is unknown only if another process has cleaned the row up at just the wrong time.
        for _ in 0..3 {
            let renew = vec![(token.clone(), Operation::Renew { lease })];
            let appended = self.rows.append(&self.key, renew).await.result?;
            let (row, is_ours) = (&appended.row, appended.has_extended(&token));
            drop(self.rows.clean_up(self.key.id, row));
            if is_ours || appended.result.is_some() || row.state.cancelled.contains_key(&*token) {
                let is_alone = is_ours && row.state.len() == 1;
                self.progress.lock().sole_version = is_alone.then_some(row.version);
                return Ok(is_ours);
            }
        }
        Err(Error::unavailable(
            "the lease table does not show what was just written to it; reads must go to the primary",
        ))
    }

    async fn give_up(&self, keep: Duration) -> Result<bool> {
        let (must_cancel, is_granted, sole_version) = {
            let mut progress = self.progress.lock();
            progress.waiting = None;
            let must_cancel = progress.unanswered_acquires > 0;
            (must_cancel, progress.is_granted, progress.sole_version)
        };
        if let Some(version) = sole_version.filter(|_| keep.is_zero() && !must_cancel)
            && self.delete_row(version).await?
        {
            return Ok(true);
        }

        let (token, keep) = (self.token(), micros(keep));
        // The longer that a late acquire would block the key, the longer it is kept out.
        let duration = MIN_CANCEL_DURATION.max(micros(self.options.initial_expiry()));
        let cancel = must_cancel.then_some(Operation::Cancel { duration });
        let operations = [Operation::Release { keep }].into_iter().chain(cancel);
        let operations = operations.map(|operation| (token.clone(), operation));
        let reply = self.rows.append(&self.key, operations.collect()).await;
        let Appended { result, row } = reply.result?;
        self.rows.clean_up(self.key.id, &row).await;
        let was_forced = !must_cancel && row.state.cancelled.contains_key(&*token);
        // A release that was sent twice finds that the first has freed the key.
        let may_have_freed = !was_forced && (result.is_none() || reply.was_unanswered);
        Ok(is_granted && (result == Some(true) || may_have_freed))
    }

    /// Deletes the row if it still has `version`, and returns whether that has released the key.
    async fn delete_row(&self, version: u64) -> Result<bool> {
        let id = self.key.id;
        let reply = self.rows.deletes.send(Delete { id, version }).await;
        match reply.result? {
            Deleted::All => Ok(true),
            Deleted::None if !reply.was_unanswered => Ok(false),
            // A forced release leaves the token cancelled, so it is not taken for a deletion of ours.
            Deleted::Some | Deleted::None => {
                let state = self.rows.read(id).await?.state;
                let token = &*self.token();
                Ok(!state.holders.contains_key(token) && !state.cancelled.contains_key(token))
            }
        }
    }
}

impl LockHandle for TableHandle {
    fn try_acquire(self: Arc<Self>, enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { self.acquire(enqueue).await })
    }

    fn renew(&self, expiry: Duration) -> BackendFuture<'_, bool> {
        Box::pin(self.extend(expiry))
    }

    /// The number is taken first. If the key is still ours after that, every later holder takes a later
    /// number.
    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(async {
            let number = self.rows.fences.send(NextFence).await.result?;
            Ok(self.extend(Duration::ZERO).await?.then_some(number))
        })
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        Box::pin(async move { self.give_up(keep).await })
    }

    fn needs_release(&self) -> bool {
        let progress = self.progress.lock();
        progress.may_have_entry || progress.unanswered_acquires > 0
    }
}
