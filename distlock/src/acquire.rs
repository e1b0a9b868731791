//! Taking one key: a task's way through the local line, and at its head, through the store.

use std::future::{pending, poll_fn};
use std::sync::Arc;

use crate::contest::Contest;
use crate::deadline::{Patience, before};
use crate::error::Result;
use crate::grant::Hold;
use crate::local_queue::{Line, Lines, Place, Turn, Wish};
use crate::release::{Job, Release};
use crate::store::Store;
use crate::terms::Terms;

pub(crate) type LocalLines = Arc<Lines<Hold, Contest>>;

pub(crate) async fn acquire(
    store: &Arc<Store>,
    lines: &LocalLines,
    key: &Arc<str>,
    terms: &Terms,
    patience: &Patience,
) -> Result<Hold> {
    loop {
        let line = lines.line(key);
        let runtime = tokio::runtime::Handle::try_current().ok().map(|r| r.id());
        let place = line.join(
            Wish {
                terms: *terms,
                runtime,
            },
            patience.is_short,
        );
        let mut waiter = Waiter {
            store,
            terms,
            spot: Some((line, place)),
            contest: None,
        };
        // A passed hold can be lost before its heir runs; that is no reason to stop waiting.
        if let Some(hold) = waiter.wait(patience).await? {
            return Ok(hold);
        }
    }
}

/// Dropped at any await, it leaves the line and undoes what it began at the store.
struct Waiter<'a> {
    store: &'a Arc<Store>,
    terms: &'a Terms,
    spot: Option<(Line<Hold, Contest>, Place)>,
    contest: Option<Contest>,
}

impl Waiter<'_> {
    async fn wait(&mut self, patience: &Patience) -> Result<Option<Hold>> {
        let (store, terms) = (self.store, self.terms);
        let Some((line, place)) = &self.spot else {
            return Ok(None);
        };
        let turn = |overdue| poll_fn(move |cx| line.poll_turn(place, overdue, cx.waker()));
        let in_time = match patience.is_short && patience.is_over() {
            true => None,
            false => before(patience.until, turn(false)).await,
        };
        let turn = match in_time {
            Some(turn) => Some(turn),
            None => before(patience.overtime, turn(true)).await,
        };
        let (inherited, pause) = match turn.ok_or_else(|| store.timed_out())? {
            Turn::Passed(hold) => return Ok(hold.grant.loss().is_none().then_some(hold)),
            Turn::Refused(error) => return Err(error),
            Turn::Lead(inherited, pause) => (inherited, pause),
        };

        let fresh = || Contest::new(store.backend.ticket(&line.key, terms));
        let contest = self.contest.insert(inherited.unwrap_or_else(fresh));
        if let Some(pause) = pause.filter(|_| !patience.is_over()) {
            let until = patience
                .until
                .map_or(pause.into(), |until| until.min(pause.into()));
            before(Some(until), pending::<()>()).await;
        }
        let report = |finding| line.report(finding);
        let validity = contest.pursue(store, terms, patience, report).await?;

        let won = self.spot.take().zip(self.contest.take());
        Ok(won.map(|((line, place), contest)| {
            line.win(place);
            Hold::new(store.clone(), line, contest.ticket, terms, validity)
        }))
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let Some((line, place)) = self.spot.take() else {
            return;
        };
        let left = line.leave(place, self.contest.take(), Contest::is_worth_keeping);
        drop(left.hold);
        if let Some(contest) = left.contest {
            drop(Release::new(Job {
                store: self.store.clone(),
                key: line.key.clone(),
                ticket: contest.ticket,
                keep_until: None,
                expiry: self.terms.first_expiry(),
                asking: contest.asking,
                expects_to_hold: false,
                tried: Some(Box::new(move || line.released())),
            }));
        }
    }
}
