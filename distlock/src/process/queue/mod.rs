//! The queue in which the tasks of one `Locker` wait for one key.
//!
//! # Algorithm
//!
//! Tasks queue in order of arrival, and only the head waiter sends requests to the store. So many
//! waiting tasks cost the server no more than one does. A waiter wakes for one of three reasons,
//! which [`Wakeup`] lists:
//!
//! - It is at the head, and no task here holds the key exclusively. It now tries the store.
//! - It has been given a grant (`G`). An exclusive holder here has handed off its own, or the head
//!   has acquired one for it, as `batch` describes.
//! - Its wait has ended, and the queue knows why it cannot have the key. An outage that has lasted
//!   for `outage_wait` ends the wait of every waiter.
//!
//! A head waiter that gives up may leave its attempt (`A`) to the next waiter. An attempt includes
//! the place in the store's queue and any request in flight, so the process loses neither.
//!
//! A task that finds the queue empty gets no entry in the list unless its first try fails. See
//! [`Position::Uncontended`].
//!
//! An exclusive holder with no waiter may leave its grant in the queue, which keeps this process's
//! turn. The next task to join takes that grant out again.
//!
//! # Invariants
//!
//! - At most one task is the head. While an uncontended task is trying the store, that task is the
//!   head, and the first entry of the list is not.
//! - While a task here holds the key exclusively, no other task here tries the store.
//! - A grant or an attempt in the queue belongs to exactly one waiter. If that waiter leaves, it is
//!   passed to the next waiter or returned in a [`Cleanup`], so it is always released in the end.
//!   The exception is the grant of a kept turn, which is there only while no task waits.
//! - Every change that lets the head try the store also wakes it, so no wake-up is lost.
//! - A waiter whose wait has ended fails with `Busy` only if someone was seen to hold the key.
//!   Otherwise it waits for the reply to the head's request, and fails with that reason.
//!
//! # Locking
//!
//! One mutex protects the map of queues, and one protects each queue. No code holds both. Tasks are
//! woken, and grants and attempts are dropped, only after the queue's mutex has been released.

mod batch;
mod by_key;
mod wait_list;

use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

pub(crate) use self::batch::next_batch_size;
pub(super) use self::by_key::WaitQueues;
use self::wait_list::WaitList;
use crate::runtime::clock::CompactInstant;
use crate::runtime::sync::Mutex;
use crate::types::error::Error;
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Holder;

pub(super) struct WaitQueue<G, A> {
    pub(super) key: Arc<str>,
    /// The map from which this queue removes itself when it is dropped.
    queues: Arc<WaitQueues<G, A>>,
    state: Mutex<State<G, A>>,
}

/// A task's position in a queue. It must be given back to [`WaitQueue::on_acquired`] or
/// [`WaitQueue::leave`].
pub(super) enum Position {
    /// The task found the queue empty, and tries the store without an entry in the list. Most locks
    /// are acquired this way. Not allocating the list gains about 10% in the benchmark's workload
    /// of 256 tasks.
    Uncontended,
    /// The index of the task's entry in the list.
    Queued(usize),
}

/// Why a waiter stops waiting in the queue.
pub(super) enum Wakeup<G, A> {
    /// Another task has given it a grant.
    HandedOff(G),
    /// The waiter is the head, and should try the store.
    AtHead {
        /// The attempt that the previous head left behind, to be continued.
        attempt: Option<A>,
        /// The time before which it should not try. See [`Contention::pause_until`].
        pause_until: Option<CompactInstant>,
        /// If this is above one, it should acquire that many grants at once.
        batch_size: usize,
    },
    /// Its wait has ended, for this reason.
    Failed(Error),
}

/// What a task that has left the queue must release.
pub(super) struct Cleanup<G, A> {
    /// A grant that was handed off to the task, and that the task never saw.
    pub(super) grant: Option<G>,
    /// An attempt that no other waiter takes over. The queue counts its release as begun, so
    /// [`WaitQueue::on_release_tried`] must follow.
    pub(super) attempt: Option<A>,
}

/// The queue's mutex protects all of this, including everything in `contention`.
struct State<G, A> {
    /// Whether a task here holds the key exclusively. It stays true through a local hand-off.
    is_held: bool,
    /// How many grants this process has for the key, in any mode.
    holders: u32,
    /// Whether a task is at [`Position::Uncontended`].
    has_uncontended: bool,
    /// How many releases of this key have begun in this process.
    releases_begun: u64,
    /// How many of those have finished their first request, successfully or not.
    releases_tried: u64,
    /// Is present only while it has a waiter or a kept turn, so that a held key takes little memory.
    contention: Option<Box<Contention<G, A>>>,
}

/// The part of a queue's state that is needed only while tasks or other processes wait.
struct Contention<G, A> {
    waiters: WaitList<Waiter<G>>,
    /// The attempt that the previous head left for the present one.
    attempt: Option<A>,
    /// Why the head's last try failed.
    last_error: Option<Error>,
    /// When the first of the present series of tries that found the store unavailable was sent.
    outage_since: Option<Instant>,
    /// When a waiter last logged that it has waited long.
    warned_at: Option<CompactInstant>,
    /// The waiters whose wait has ended before any reason was known. An index may since have been
    /// freed or reused, so the entry is checked again before it is failed.
    timed_out: Vec<usize>,
    /// If the store has no queue of its own, the head waits until then after a release here, so
    /// that other processes get a turn.
    pause_until: Option<CompactInstant>,
    /// How many grants the next head may request at once.
    batch_limit: usize,
    /// The grant of a kept turn, and until when it waits for a caller.
    kept_turn: Option<(G, CompactInstant)>,
}

struct Waiter<G> {
    attempt_key: AttemptKey,
    waker: Option<Waker>,
    /// A waiter with a short wait may get only one try. That try must not find the key still taken
    /// by a holder here that is already releasing, so it waits for such releases first.
    is_short_wait: bool,
    /// The value of `releases_begun` when it became the head. It waits only for those releases,
    /// because the later ones of other readers could go on without end.
    releases_ahead: Option<u64>,
    /// Whether it is listed in [`Contention::timed_out`].
    is_timed_out: bool,
    /// The grant or the error with which another task has taken it out of the list.
    outcome: Option<Result<G, Error>>,
}

/// What two waiters must have in common for one to continue the other's attempt.
#[derive(Clone, Copy, PartialEq)]
struct AttemptKey {
    options: LockOptions,
    /// An attempt uses a connection that works only while this runtime does.
    runtime: Option<tokio::runtime::Id>,
}

/// The tasks to wake once the mutex has been released.
type Wakers = smallvec::SmallVec<[Waker; 2]>;

impl<G, A> WaitQueue<G, A> {
    /// Runs `change` under the mutex, and then wakes the tasks that it has collected.
    fn update<T>(&self, change: impl FnOnce(&mut State<G, A>, &mut Wakers) -> T) -> T {
        let mut wakers = Wakers::new();
        let mut state = self.state.lock();
        let result = change(&mut state, &mut wakers);
        let unused = state.contention.take_if(|it| it.is_unused());
        drop((state, unused));
        wakers.into_iter().for_each(Waker::wake);
        result
    }

    /// Puts the current task at the end of the queue. If a turn was kept, the task becomes the owner
    /// of that grant.
    pub(super) fn join(&self, options: &LockOptions, is_short_wait: bool) -> (Position, Option<G>) {
        let mut state = self.state.lock();
        let is_empty = !state.is_held && !state.has_uncontended && state.contention.is_none();
        let must_await_release = is_short_wait && state.releases_tried < state.releases_begun;
        if is_empty && !must_await_release {
            state.has_uncontended = true;
            return (Position::Uncontended, None);
        }
        let waiter = Waiter::new(AttemptKey::of_current_task(options), is_short_wait);
        let contention = state.contention();
        let position = Position::Queued(contention.waiters.push_back(waiter));
        (position, contention.kept_turn.take().map(|it| it.0))
    }

    /// Polls for the wake-up of the waiter at `index`. `is_timed_out` says that its wait has ended.
    pub(super) fn poll_wakeup(
        &self,
        index: usize,
        is_timed_out: bool,
        waker: &Waker,
    ) -> Poll<Wakeup<G, A>> {
        self.update(|state, _| state.poll_wakeup(index, is_timed_out, waker))
    }

    /// Records why the head's try failed, and fails the waiters whose wait has ended with that.
    ///
    /// If the store has now been unavailable for `outage_wait`, it fails every other waiter, and
    /// returns the error for the head. `tried_at` is when the try began, if outages are timed.
    pub(super) fn on_try_failed(
        &self,
        position: &mut Position,
        options: &LockOptions,
        error: Error,
        tried_at: Option<Instant>,
        outage_wait: Duration,
    ) -> Result<(), Error> {
        self.update(|state, wakers| {
            let index = state.ensure_queued(position, || AttemptKey::of_current_task(options));
            *position = Position::Queued(index);
            let contention = state.contention();
            contention.fail_timed_out(|| error.clone(), wakers);
            contention.last_error = Some(error.clone());
            let since = contention.outage_since.or(tried_at);
            contention.outage_since = since.filter(|_| error.is_transient());
            if (contention.outage_since).is_none_or(|since| since.elapsed() < outage_wait) {
                return Ok(());
            }
            contention.outage_since = None;
            while let Some(behind) = contention.waiters.next(index) {
                contention.complete(behind, Err(error.clone()), wakers);
            }
            Err(error)
        })
    }

    /// Whether a task here holds the key, in any mode.
    pub(super) fn has_holders(&self) -> bool {
        self.state.lock().holders > 0
    }

    /// Whether the caller may warn about its long wait. Among the tasks that wait together, only one
    /// may in each `interval`.
    pub(super) fn claim_warning(&self, now: CompactInstant, interval: Duration) -> bool {
        let mut state = self.state.lock();
        let Some(contention) = &mut state.contention else {
            return true;
        };
        let is_due = contention.warned_at.is_none_or(|at| now - at >= interval);
        if is_due {
            contention.warned_at = Some(now);
        }
        is_due
    }

    /// Removes the head, which the store has granted the key. If the lock is not exclusive, the
    /// next waiter tries the store at once.
    pub(super) fn on_acquired(&self, position: Position, mode: Mode) {
        self.update(|state, wakers| {
            match position {
                Position::Uncontended => state.has_uncontended = false,
                Position::Queued(index) => drop(state.contention().waiters.remove(index)),
            }
            state.is_held = mode == Mode::Exclusive;
            state.holders += 1;
            if let Some(contention) = &mut state.contention {
                contention.set_batch_limit(usize::from(contention.last_error.is_none()));
                (contention.last_error, contention.outage_since) = (None, None);
                if state.is_held {
                    contention.fail_timed_out(busy_in_this_process, wakers);
                }
            }
            state.wake_head(wakers);
        });
    }

    /// Removes a task that is not taking a grant from the store with it. If it was the head, the
    /// next waiter continues its attempt, provided that their [`AttemptKey`]s are equal and the
    /// attempt is `worth_continuing`.
    pub(super) fn leave(
        &self,
        position: Position,
        options: &LockOptions,
        mut attempt: Option<A>,
        worth_continuing: impl FnOnce(&A) -> bool,
    ) -> Cleanup<G, A> {
        self.update(|state, wakers| {
            // An uncontended task has not recorded its runtime, and may be dropped in another one.
            // With no runtime in its key, no waiter in a runtime continues its attempt.
            let without_runtime = || AttemptKey {
                options: *options,
                runtime: None,
            };
            let index = state.ensure_queued(&position, without_runtime);
            let was_head = state.is_head(index);
            let contention = state.contention();
            let waiter = contention.waiters.remove(index);
            if was_head {
                // A head that never ran leaves the attempt that it was to continue.
                attempt = attempt.take().or(contention.attempt.take());
                let next_key = contention.head().map(|next| next.attempt_key);
                if next_key == Some(waiter.attempt_key)
                    && attempt.as_ref().is_some_and(worth_continuing)
                {
                    contention.attempt = attempt.take();
                } else {
                    contention.last_error = None;
                }
                state.wake_head(wakers);
            }
            state.releases_begun += u64::from(attempt.is_some());
            Cleanup {
                grant: waiter.outcome.and_then(Result::ok),
                attempt,
            }
        })
    }

    /// Gives the exclusive holder's grant to the head, if `suits` accepts the head's options.
    ///
    /// The caller holds the grant's mutex, so it gets the waker to call after releasing that.
    /// `None` means that there was no hand-off.
    pub(super) fn hand_off(
        &self,
        suits: impl FnOnce(&LockOptions) -> bool,
        grant: impl FnOnce() -> G,
    ) -> Option<Wakers> {
        let mut state = self.state.lock();
        let contention = state.contention.as_mut()?;
        let head = contention.waiters.head()?;
        if !suits(&contention.waiters[head].attempt_key.options) {
            return None;
        }
        let mut wakers = Wakers::new();
        contention.complete(head, Ok(grant()), &mut wakers);
        Some(wakers)
    }

    /// Keeps the exclusive holder's grant for a task that joins by `until`, unless a task waits
    /// already. It returns whether it did.
    pub(super) fn keep_turn(&self, grant: impl FnOnce() -> G, until: CompactInstant) -> bool {
        let mut state = self.state.lock();
        let contention = state.contention();
        let has_no_waiter = contention.waiters.head().is_none();
        if has_no_waiter {
            contention.kept_turn = Some((grant(), until));
        }
        has_no_waiter
    }

    /// Takes out the grant of a kept turn, if `is_over` accepts the time until which it was kept.
    pub(super) fn end_kept_turn(&self, is_over: impl FnOnce(CompactInstant) -> bool) -> Option<G> {
        self.update(|state, _| {
            let kept_turn = &mut state.contention.as_mut()?.kept_turn;
            kept_turn.take_if(|it| is_over(it.1)).map(|it| it.0)
        })
    }

    /// Records that a holder has begun its release. [`on_release_tried`](Self::on_release_tried)
    /// must follow.
    pub(super) fn begin_release(&self, mode: Mode, pause_until: Option<CompactInstant>) {
        self.update(|state, wakers| {
            if mode == Mode::Exclusive {
                state.is_held = false;
            }
            state.holders -= 1;
            state.releases_begun += 1;
            if let Some(contention) = &mut state.contention {
                contention.pause_until = pause_until;
            }
            state.wake_head(wakers);
        });
    }

    /// Records that a release has finished its first request, successfully or not.
    pub(super) fn on_release_tried(&self) {
        self.update(|state, wakers| {
            state.releases_tried += 1;
            state.wake_head(wakers);
        });
    }
}

impl<G, A> State<G, A> {
    fn new() -> Self {
        Self {
            is_held: false,
            holders: 0,
            has_uncontended: false,
            releases_begun: 0,
            releases_tried: 0,
            contention: None,
        }
    }

    fn contention(&mut self) -> &mut Contention<G, A> {
        self.contention.get_or_insert_with(Contention::new)
    }

    fn is_head(&self, index: usize) -> bool {
        let first = self.contention.as_ref().and_then(|it| it.waiters.head());
        first == Some(index) && !self.has_uncontended
    }

    /// Returns the index of the task's entry. An uncontended task gets one at the front of the list.
    fn ensure_queued(&mut self, position: &Position, key: impl FnOnce() -> AttemptKey) -> usize {
        match *position {
            Position::Queued(index) => index,
            Position::Uncontended => {
                self.has_uncontended = false;
                let waiter = Waiter::new(key(), false);
                self.contention().waiters.push_front(waiter)
            }
        }
    }

    fn poll_wakeup(
        &mut self,
        index: usize,
        is_timed_out: bool,
        waker: &Waker,
    ) -> Poll<Wakeup<G, A>> {
        let is_head = self.is_head(index);
        let contention = self.contention.get_or_insert_with(Contention::new);
        let waiter = &mut contention.waiters[index];
        if let Some(outcome) = waiter.outcome.take() {
            return Poll::Ready(outcome.map_or_else(Wakeup::Failed, Wakeup::HandedOff));
        }
        if is_head && !self.is_held {
            let releases_ahead = *waiter.releases_ahead.get_or_insert(self.releases_begun);
            let may_get_one_try_only = waiter.is_short_wait || is_timed_out;
            if !may_get_one_try_only || self.releases_tried >= releases_ahead {
                waiter.is_timed_out = false;
                waiter.waker = None;
                return Poll::Ready(Wakeup::AtHead {
                    batch_size: contention.begin_batch(index, self.holders),
                    attempt: contention.attempt.take(),
                    pause_until: contention.pause_until.take(),
                });
            }
        }
        if is_timed_out {
            if self.is_held {
                return Poll::Ready(Wakeup::Failed(busy_in_this_process()));
            }
            if let Some(error) = contention.last_error.as_ref().filter(|_| !is_head) {
                return Poll::Ready(Wakeup::Failed(error.clone()));
            }
            if !std::mem::replace(&mut waiter.is_timed_out, true) {
                contention.timed_out.push(index);
            }
        }
        waiter.waker = Some(waker.clone());
        Poll::Pending
    }

    /// Wakes the first entry of the list, if it may be able to try the store now.
    fn wake_head(&mut self, wakers: &mut Wakers) {
        if !self.is_held
            && !self.has_uncontended
            && let Some(contention) = &mut self.contention
            && let Some(head) = contention.waiters.head()
        {
            wakers.extend(contention.waiters[head].waker.take());
        }
    }
}

impl<G, A> Contention<G, A> {
    fn new() -> Box<Self> {
        Box::new(Self {
            waiters: WaitList::new(),
            attempt: None,
            last_error: None,
            outage_since: None,
            warned_at: None,
            timed_out: Vec::new(),
            pause_until: None,
            batch_limit: 1,
            kept_turn: None,
        })
    }

    fn is_unused(&self) -> bool {
        self.waiters.is_empty() && self.kept_turn.is_none()
    }

    fn head(&self) -> Option<&Waiter<G>> {
        self.waiters.head().map(|head| &self.waiters[head])
    }

    /// Fails every waiter whose wait has ended, now that `reason` is known.
    fn fail_timed_out(&mut self, reason: impl Fn() -> Error, wakers: &mut Wakers) {
        for index in std::mem::take(&mut self.timed_out) {
            if self.waiters.is_linked(index) && self.waiters[index].is_timed_out {
                self.complete(index, Err(reason()), wakers);
            }
        }
    }

    /// Takes a waiter out of the order, and leaves it `outcome` to read when it wakes.
    fn complete(&mut self, index: usize, outcome: Result<G, Error>, wakers: &mut Wakers) {
        self.waiters.unlink(index);
        let waiter = &mut self.waiters[index];
        waiter.outcome = Some(outcome);
        wakers.extend(waiter.waker.take());
    }
}

impl<G> Waiter<G> {
    fn new(attempt_key: AttemptKey, is_short_wait: bool) -> Self {
        Self {
            attempt_key,
            waker: None,
            is_short_wait,
            releases_ahead: None,
            is_timed_out: false,
            outcome: None,
        }
    }
}

impl AttemptKey {
    fn of_current_task(options: &LockOptions) -> Self {
        Self {
            options: *options,
            runtime: tokio::runtime::Handle::try_current().ok().map(|it| it.id()),
        }
    }
}

fn busy_in_this_process() -> Error {
    Error::busy(Some(Holder::this_process()))
}
