//! The line of this process's tasks at one key.
//!
//! Tasks stand in order of arrival, and only the head contends at the store, so a crowd costs the
//! server what one waiter does. The head may lead once no task here holds the key exclusively.
//! A holder can pass its hold (`H`) straight to the head. A head that gives up leaves its contest
//! (`C`: its place in the server's queue) to the next task that can use it.
//!
//! A task that finds the line empty leads at once, as a *scout*: it is ahead of all who come later,
//! but has no entry in the list unless its first try fails. Most locks are taken that way.
//!
//! A task whose wait is over is *overdue*. It is refused as soon as the line knows why, and never
//! on a guess: a key that nobody was seen to hold is not busy.
//!
//! One mutex guards a line. Tasks are woken, and holds and contests dropped, only outside it.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Poll, Waker};

use crate::runtime::clock::CompactInstant;
use crate::runtime::sync::Mutex;
use slab::Slab;

use crate::types::error::Error;
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Holder;

/// Every line in use. A line exists only while something refers to it.
pub(crate) struct Lines<H, C>(Mutex<HashMap<Arc<str>, Entry<H, C>>>);

struct Entry<H, C> {
    users: usize,
    state: Arc<Mutex<State<H, C>>>,
}

pub(crate) struct Line<H, C> {
    pub(crate) key: Arc<str>,
    lines: Arc<Lines<H, C>>,
    state: Arc<Mutex<State<H, C>>>,
}

/// A task's place in a line, until it is given to [`Line::win`] or [`Line::leave`].
pub(crate) enum Place {
    Scout,
    Listed(usize),
}

#[derive(Clone, Copy, PartialEq)]
struct Wish {
    options: LockOptions,
    /// A contest's connection works only while its runtime does.
    runtime: Option<tokio::runtime::Id>,
}

impl Wish {
    fn here(options: &LockOptions) -> Self {
        Self {
            options: *options,
            runtime: tokio::runtime::Handle::try_current().ok().map(|r| r.id()),
        }
    }
}

pub(crate) enum Turn<H, C> {
    /// The last holder passed its hold on.
    Passed(H),
    /// Contend at the store, going on with this contest if there is one, but not before the pause.
    Lead(Option<C>, Option<CompactInstant>),
    Refused(Error),
}

/// What a task that left must dispose of.
pub(crate) struct Leftovers<H, C> {
    pub(crate) hold: Option<H>,
    /// Counts as a release in progress, until [`Line::released`].
    pub(crate) contest: Option<C>,
}

struct State<H, C> {
    /// Whether a task here holds the key exclusively.
    held: bool,
    has_scout: bool,
    /// How many releases have begun, and how many of those have had their first try.
    releases_begun: u64,
    releases_tried: u64,
    /// There only while a task waits, so that a held key costs little.
    crowd: Option<Box<Crowd<H, C>>>,
}

struct Crowd<H, C> {
    /// A doubly linked list, so that any task leaves in constant time.
    waiters: Slab<Waiter<H>>,
    head: Option<usize>,
    tail: Option<usize>,
    /// Left for the head by the one before it.
    contest: Option<C>,
    /// Why the head's last try failed.
    finding: Option<Error>,
    /// Tasks that await a reason to be refused. An index may be stale.
    overdue: Vec<usize>,
    /// Gives other processes their chance, where the store has no queue.
    pause: Option<CompactInstant>,
}

struct Waiter<H> {
    wish: Wish,
    prev: Option<usize>,
    next: Option<usize>,
    waker: Option<Waker>,
    hurried: bool,
    /// The releases begun when its turn came. Later ones, of other readers, must not hold it up.
    releases_ahead: Option<u64>,
    overdue: bool,
    /// Set when the task is taken out of the list by someone else.
    outcome: Option<Result<H, Error>>,
    linked: bool,
}

impl<H, C> Lines<H, C> {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(HashMap::new())))
    }

    pub(crate) fn line(self: &Arc<Self>, key: &Arc<str>) -> Line<H, C> {
        let mut lines = self.0.lock();
        let entry = lines.entry(key.clone()).or_insert_with(|| Entry {
            users: 0,
            state: Arc::new(Mutex::new(State::new())),
        });
        entry.users += 1;
        Line {
            key: key.clone(),
            lines: self.clone(),
            state: entry.state.clone(),
        }
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    /// How many tasks wait for `key`.
    pub(crate) fn waiting(&self, key: &str) -> usize {
        let lines = self.0.lock();
        let state = lines.get(key).map(|entry| entry.state.lock());
        state.map_or(0, |state| {
            let listed = state.crowd.as_ref().map_or(0, |crowd| crowd.waiters.len());
            listed + usize::from(state.has_scout)
        })
    }
}

impl<H, C> Drop for Line<H, C> {
    fn drop(&mut self) {
        let mut lines = self.lines.0.lock();
        // Most often it is the last user, so that this is the only look-up.
        let Some((key, mut entry)) = lines.remove_entry(&self.key) else {
            return;
        };
        entry.users -= 1;
        if entry.users > 0 {
            lines.insert(key, entry);
        } else {
            crate::runtime::collections::shrink_if_sparse(&mut lines);
        }
    }
}

impl<H, C> Line<H, C> {
    fn with<T>(&self, change: impl FnOnce(&mut State<H, C>, &mut Wakers) -> T) -> T {
        let mut wakers = Wakers::new();
        let mut state = self.state.lock();
        let result = change(&mut state, &mut wakers);
        let gone = state.crowd.take_if(|crowd| crowd.waiters.is_empty());
        drop((state, gone));
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// A `hurried` task may get one try only, so it lets this process's releases go first.
    pub(crate) fn join(&self, options: &LockOptions, hurried: bool) -> Place {
        let mut state = self.state.lock();
        let is_empty = !state.held && !state.has_scout && state.crowd.is_none();
        if is_empty && !(hurried && state.releases_tried < state.releases_begun) {
            state.has_scout = true;
            return Place::Scout;
        }
        Place::Listed(state.crowd().push(Wish::here(options), hurried))
    }

    pub(crate) fn poll_turn(&self, index: usize, overdue: bool, waker: &Waker) -> Poll<Turn<H, C>> {
        self.with(|state, _| state.poll_turn(index, overdue, waker))
    }

    /// The leader tells why its try failed.
    pub(crate) fn report(&self, place: &mut Place, options: &LockOptions, finding: Error) {
        self.with(|state, wakers| {
            *place = Place::Listed(state.index_of(place, || Wish::here(options)));
            state.crowd().refuse_overdue(|| finding.clone(), wakers);
            state.crowd().finding = Some(finding);
        });
    }

    /// The leader was granted the key.
    pub(crate) fn win(&self, place: Place, mode: Mode) {
        self.with(|state, wakers| {
            match place {
                Place::Scout => state.has_scout = false,
                Place::Listed(index) => drop(state.crowd().remove(index)),
            }
            state.held = mode == Mode::Exclusive;
            if let Some(crowd) = &mut state.crowd {
                crowd.finding = None;
                if state.held {
                    crowd.refuse_overdue(busy_here, wakers);
                }
            }
            state.wake_head(wakers);
        });
    }

    /// Leaves without the key. The next task inherits `contest` if it is `worth_keeping`.
    pub(crate) fn leave(
        &self,
        place: Place,
        options: &LockOptions,
        mut contest: Option<C>,
        worth_keeping: impl FnOnce(&C) -> bool,
    ) -> Leftovers<H, C> {
        self.with(|state, wakers| {
            // A scout may be dropped outside its runtime, so nobody inherits from it.
            let unknown = || Wish {
                options: *options,
                runtime: None,
            };
            let index = state.index_of(&place, unknown);
            let is_led = state.has_scout;
            let crowd = state.crowd();
            let was_head = crowd.head == Some(index) && !is_led;
            let waiter = crowd.remove(index);
            if was_head {
                contest = contest.take().or(crowd.contest.take());
                let heir = crowd.head.map(|head| crowd.waiters[head].wish);
                if heir == Some(waiter.wish) && contest.as_ref().is_some_and(worth_keeping) {
                    crowd.contest = contest.take();
                } else {
                    crowd.finding = None;
                }
                state.wake_head(wakers);
            }
            state.releases_begun += u64::from(contest.is_some());
            Leftovers {
                hold: waiter.outcome.and_then(Result::ok),
                contest,
            }
        })
    }

    /// Gives the exclusive holder's hold to the head, if that one's terms suit it. The caller
    /// wakes it, once outside its own mutex.
    pub(crate) fn pass(
        &self,
        suits: impl FnOnce(&LockOptions) -> bool,
        hold: impl FnOnce() -> H,
    ) -> Option<Wakers> {
        let mut state = self.state.lock();
        let crowd = state.crowd.as_mut()?;
        let heir = crowd
            .head
            .filter(|&head| suits(&crowd.waiters[head].wish.options))?;
        let mut wakers = Wakers::new();
        crowd.settle(heir, Ok(hold()), &mut wakers);
        Some(wakers)
    }

    /// A holder's release begins; [`Line::released`] must follow.
    pub(crate) fn vacate(&self, mode: Mode, pause: Option<CompactInstant>) {
        self.with(|state, wakers| {
            state.held &= mode != Mode::Exclusive;
            state.releases_begun += 1;
            if let Some(crowd) = &mut state.crowd {
                crowd.pause = pause;
            }
            state.wake_head(wakers);
        });
    }

    pub(crate) fn released(&self) {
        self.with(|state, wakers| {
            state.releases_tried += 1;
            state.wake_head(wakers);
        });
    }
}

type Wakers = smallvec::SmallVec<[Waker; 2]>;
fn busy_here() -> Error {
    Error::busy(Some(Holder::this_process()))
}

impl<H, C> State<H, C> {
    fn new() -> Self {
        Self {
            held: false,
            has_scout: false,
            releases_begun: 0,
            releases_tried: 0,
            crowd: None,
        }
    }

    fn crowd(&mut self) -> &mut Crowd<H, C> {
        self.crowd.get_or_insert_with(Crowd::new)
    }

    /// Puts a scout at the head of the list.
    fn index_of(&mut self, place: &Place, wish: impl FnOnce() -> Wish) -> usize {
        match *place {
            Place::Listed(index) => index,
            Place::Scout => {
                self.has_scout = false;
                self.crowd().push_front(wish())
            }
        }
    }

    fn poll_turn(&mut self, index: usize, overdue: bool, waker: &Waker) -> Poll<Turn<H, C>> {
        let crowd = self.crowd.get_or_insert_with(Crowd::new);
        let is_head = crowd.head == Some(index) && !self.has_scout;
        let waiter = &mut crowd.waiters[index];
        if let Some(outcome) = waiter.outcome.take() {
            return Poll::Ready(outcome.map_or_else(Turn::Refused, Turn::Passed));
        }
        let may_lead = is_head && !self.held && {
            let ahead = *waiter.releases_ahead.get_or_insert(self.releases_begun);
            !(waiter.hurried || overdue) || self.releases_tried >= ahead
        };
        if may_lead {
            waiter.overdue = false;
            waiter.waker = None;
            return Poll::Ready(Turn::Lead(crowd.contest.take(), crowd.pause.take()));
        }
        if overdue {
            if self.held {
                return Poll::Ready(Turn::Refused(busy_here()));
            }
            if let Some(finding) = crowd.finding.as_ref().filter(|_| !is_head) {
                return Poll::Ready(Turn::Refused(finding.clone()));
            }
            if !std::mem::replace(&mut waiter.overdue, true) {
                crowd.overdue.push(index);
            }
        }
        waiter.waker = Some(waker.clone());
        Poll::Pending
    }

    fn wake_head(&mut self, wakers: &mut Wakers) {
        if let Some(crowd) = self
            .crowd
            .as_mut()
            .filter(|_| !self.held && !self.has_scout)
            && let Some(head) = crowd.head
        {
            wakers.extend(crowd.waiters[head].waker.take());
        }
    }
}

impl<H, C> Crowd<H, C> {
    fn new() -> Box<Self> {
        Box::new(Self {
            waiters: Slab::with_capacity(1),
            head: None,
            tail: None,
            contest: None,
            finding: None,
            overdue: Vec::new(),
            pause: None,
        })
    }
    fn refuse_overdue(&mut self, reason: impl Fn() -> Error, wakers: &mut Wakers) {
        for index in std::mem::take(&mut self.overdue) {
            if self
                .waiters
                .get(index)
                .is_some_and(|w| w.overdue && w.linked)
            {
                self.settle(index, Err(reason()), wakers);
            }
        }
    }

    fn settle(&mut self, index: usize, outcome: Result<H, Error>, wakers: &mut Wakers) {
        self.unlink(index);
        let waiter = &mut self.waiters[index];
        waiter.outcome = Some(outcome);
        wakers.extend(waiter.waker.take());
    }

    fn push(&mut self, wish: Wish, hurried: bool) -> usize {
        self.link(wish, hurried, self.tail, None)
    }

    fn push_front(&mut self, wish: Wish) -> usize {
        self.link(wish, false, None, self.head)
    }

    fn link(
        &mut self,
        wish: Wish,
        hurried: bool,
        prev: Option<usize>,
        next: Option<usize>,
    ) -> usize {
        let index = self.waiters.insert(Waiter {
            wish,
            prev,
            next,
            waker: None,
            hurried,
            releases_ahead: None,
            overdue: false,
            outcome: None,
            linked: true,
        });
        match prev {
            Some(prev) => self.waiters[prev].next = Some(index),
            None => self.head = Some(index),
        }
        match next {
            Some(next) => self.waiters[next].prev = Some(index),
            None => self.tail = Some(index),
        }
        index
    }

    fn unlink(&mut self, index: usize) {
        let waiter = &mut self.waiters[index];
        if !std::mem::take(&mut waiter.linked) {
            return;
        }
        let (prev, next) = (waiter.prev, waiter.next);
        match prev {
            Some(prev) => self.waiters[prev].next = next,
            None => self.head = next,
        }
        match next {
            Some(next) => self.waiters[next].prev = prev,
            None => self.tail = prev,
        }
    }

    fn remove(&mut self, index: usize) -> Waiter<H> {
        self.unlink(index);
        self.waiters.remove(index)
    }
}
