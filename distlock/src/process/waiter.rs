//! Taking one key: a task's way through the local line, and at its head, through the store.

use std::future::{pending, poll_fn};
use std::sync::Arc;

use super::attempt::Contest;
use super::grant::Hold;
use super::queue::{Line, Lines, Place, Turn};
use super::release::{Job, Owner, Release};
use super::store::Store;
use crate::backend::LockHandle;
use crate::runtime::timeout::{Patience, before};
use crate::types::error::Result;
use crate::types::options::LockOptions;

pub(crate) type LocalLines = Arc<Lines<Hold, Contest>>;

pub(crate) async fn acquire(
    store: &Arc<Store>,
    lines: &LocalLines,
    key: &Arc<str>,
    options: &LockOptions,
    patience: &Patience,
) -> Result<Hold> {
    loop {
        let mut waiter = Waiter::join(store, lines.line(key), options, patience);
        // A passed hold can be lost before its heir runs; that is no reason to stop waiting.
        if let Some(hold) = waiter.wait(patience).await? {
            return Ok(hold);
        }
    }
}

/// Dropped at any await, it leaves the line and undoes what it began at the store.
struct Waiter<'a> {
    store: &'a Arc<Store>,
    options: &'a LockOptions,
    spot: Option<(Line<Hold, Contest>, Place)>,
    contest: Option<Contest>,
}

impl<'a> Waiter<'a> {
    fn join(
        store: &'a Arc<Store>,
        line: Line<Hold, Contest>,
        options: &'a LockOptions,
        patience: &Patience,
    ) -> Self {
        let place = line.join(options, patience.is_short);
        Self {
            store,
            options,
            spot: Some((line, place)),
            contest: None,
        }
    }

    async fn wait(&mut self, patience: &Patience) -> Result<Option<Hold>> {
        let (store, options) = (self.store, self.options);
        let Some((line, place)) = &mut self.spot else {
            return Ok(None);
        };
        let mut pause = None;
        if let Place::Listed(index) = *place {
            match await_turn(line, index, patience).await {
                Some(Turn::Passed(hold)) => return Ok(hold.grant.loss().is_none().then_some(hold)),
                Some(Turn::Refused(error)) => return Err(error),
                Some(Turn::Lead(inherited, until)) => (self.contest, pause) = (inherited, until),
                None => return Err(store.timed_out()),
            }
        }

        let fresh = || Contest::new(store.backend.handle(&line.key, options));
        let contest = self.contest.get_or_insert_with(fresh);
        if let Some(pause) = pause.filter(|_| !patience.is_over()) {
            let until = patience
                .until
                .map_or(pause.into(), |until| until.min(pause.into()));
            before(Some(until), pending::<()>()).await;
        }
        let report = |finding| line.report(place, options, finding);
        let validity = contest.pursue(store, options, patience, report).await?;

        let won = self.spot.take().zip(self.contest.take());
        Ok(won.map(|((line, place), contest)| {
            line.win(place, options.mode);
            Hold::new(store.clone(), line, contest.handle, options, validity)
        }))
    }
}

/// `None` if even the overtime brings neither a turn nor a reason to be refused.
async fn await_turn(
    line: &Line<Hold, Contest>,
    index: usize,
    patience: &Patience,
) -> Option<Turn<Hold, Contest>> {
    let turn = |overdue| poll_fn(move |cx| line.poll_turn(index, overdue, cx.waker()));
    if !(patience.is_short && patience.is_over())
        && let Some(turn) = before(patience.until, turn(false)).await
    {
        return Some(turn);
    }
    before(patience.overtime, turn(true)).await
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let Some((line, place)) = self.spot.take() else {
            return;
        };
        let left = line.leave(
            place,
            self.options,
            self.contest.take(),
            Contest::is_worth_keeping,
        );
        drop(left.hold);
        if let Some(contest) = left.contest {
            drop(Release::new(Job {
                owner: Arc::new(Quitter {
                    store: self.store.clone(),
                    line,
                    handle: contest.handle,
                }),
                keep_until: None,
                expiry: self.options.initial_expiry(),
                asking: contest.asking,
                expects_to_hold: false,
                is_tried: false,
            }));
        }
    }
}

/// What is left of a waiter that gave up.
struct Quitter {
    store: Arc<Store>,
    line: Line<Hold, Contest>,
    handle: Arc<dyn LockHandle>,
}

impl Owner for Quitter {
    fn store(&self) -> &Store {
        &self.store
    }

    fn key(&self) -> &Arc<str> {
        &self.line.key
    }

    fn handle(&self) -> &Arc<dyn LockHandle> {
        &self.handle
    }

    fn tried(&self) {
        self.line.released();
    }
}
