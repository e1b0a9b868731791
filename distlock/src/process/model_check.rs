//! Runs the real wait queue, attempt, hand-off, `detach`, `keep` and `drain` on `memory://`, under a
//! scheduler that may switch threads at every primitive of `runtime::sync`.
//!
//! No timer ever fires here, so a lost wake-up shows as a deadlock and is not hidden by a retry.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use shuttle::future::block_on;
use shuttle::scheduler::{
    DfsScheduler, PctScheduler, RandomScheduler, Schedule, Scheduler, Task, TaskId,
};
use shuttle::{Config, Runner, thread};

use crate::__private::run_detached;
use crate::{Error, ErrorKind, Lease, LockRequest, Locker};

const KEY: &str = "key";
const NESTED_KEY: &str = "nested";
const HOUR: Duration = Duration::from_secs(3600);
/// What a writer adds to the count of running bodies. A reader adds one.
const WRITER: usize = 1000;

#[derive(Clone, Copy)]
enum Caller {
    /// Waits, then releases explicitly.
    Releases,
    /// Waits, then drops its guard.
    DropsGuard,
    /// Waits with another `ttl`, so that it can take over neither a grant nor an attempt.
    OtherTtl,
    Reader,
    /// A reader that drops its future after this many polls, even in the middle of a batch.
    ReaderCancelsAfter(usize),
    TriesOnce,
    /// Drops its future after this many polls, even if a grant has been handed off to it.
    CancelsAfter(usize),
    /// Drops a call with a detached body after this many polls.
    Detaches(usize),
    /// Does the same inside a body that holds the key, so that the detached body re-enters it.
    DetachesNested(usize),
    /// Gives a kept guard to another thread, and drops its call after this many polls.
    Keeps(usize),
    /// Has another thread try to keep its lease while it releases.
    KeepsLate,
    /// Takes a second key inside its body, which a drain must not refuse.
    Nests,
    Drains,
}

/// What the callers of one schedule share.
struct World {
    locker: Locker,
    /// The sum of the weights of the running bodies.
    inside: AtomicUsize,
    is_draining: AtomicBool,
    is_drained: AtomicBool,
}

impl World {
    fn request(&self) -> LockRequest {
        self.locker.lock(KEY).wait_forever()
    }

    /// The value of a call, or `None` if a drain refused it.
    fn admitted<T>(&self, outcome: Result<T, Error>) -> Option<T> {
        if let Err(error) = &outcome {
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!(self.is_draining.load(SeqCst), "{error}");
        }
        outcome.ok()
    }

    fn enter(&self, weight: usize) {
        let others = self.inside.fetch_add(weight, SeqCst);
        assert!(
            others < if weight == WRITER { 1 } else { WRITER },
            "two holders"
        );
    }

    fn leave(&self, weight: usize, lease: &Lease) {
        // This takes a mutex, so the scheduler may run another thread inside the body.
        assert!(lease.is_held());
        assert!(!self.is_drained.load(SeqCst), "a body outlasted the drain");
        self.inside.fetch_sub(weight, SeqCst);
    }

    fn work(&self, weight: usize, lease: &Lease) {
        self.enter(weight);
        self.leave(weight, lease);
    }

    /// A call whose body spans an await. If that body is dropped there, `inside` is never restored.
    fn detached(self: &Arc<Self>) -> impl Future<Output = Result<(), Error>> {
        let world = self.clone();
        run_detached(Ok(self.request()), |lease| async move {
            world.enter(WRITER);
            pend_once().await;
            world.leave(WRITER, &lease);
        })
    }

    fn call(self: &Arc<Self>, caller: Caller) -> Option<()> {
        let acquire = |request: LockRequest| self.admitted(block_on(request.into_future()));
        match caller {
            Caller::Releases => {
                let guard = acquire(self.request())?;
                self.work(WRITER, &guard);
                block_on(guard.release()).unwrap();
            }
            Caller::DropsGuard => self.work(WRITER, &*acquire(self.request())?),
            Caller::OtherTtl => self.work(WRITER, &*acquire(self.request().ttl(HOUR))?),
            Caller::Reader => self.work(1, &*acquire(self.request().shared())?),
            Caller::ReaderCancelsAfter(polls) => {
                let outcome = poll_and_drop(polls, self.request().shared().into_future())?;
                self.work(1, &*self.admitted(outcome)?);
            }
            Caller::TriesOnce => {
                match block_on(self.request().wait(Duration::ZERO).into_future()) {
                    Err(error) if error.kind() == ErrorKind::Busy => {}
                    outcome => self.work(WRITER, &*self.admitted(outcome)?),
                }
            }
            Caller::CancelsAfter(polls) => {
                let outcome = poll_and_drop(polls, self.request().into_future())?;
                self.work(WRITER, &*self.admitted(outcome)?);
            }
            Caller::Detaches(polls) => self.admitted(poll_and_drop(polls, self.detached())?)?,
            Caller::DetachesNested(polls) => {
                let body = |_| async { poll_and_drop(polls, self.detached()).map(Result::unwrap) };
                self.admitted(block_on(self.request().run(body)))?;
            }
            Caller::Keeps(polls) => {
                let body = |lease: Lease| async move {
                    let (world, kept) = (self.clone(), lease.keep());
                    thread::spawn(move || world.work(WRITER, &kept));
                    pend_once().await;
                };
                self.admitted(poll_and_drop(polls, self.request().run(body))?)?;
            }
            Caller::KeepsLate => {
                let guard = acquire(self.request())?;
                let (world, lease) = (self.clone(), Lease::clone(&guard));
                thread::spawn(move || {
                    let kept = lease.keep();
                    kept.is_held().then(|| world.work(WRITER, &kept))
                });
                block_on(guard.release()).unwrap();
            }
            Caller::Nests => {
                let body = |lease| async move {
                    let nested = self.locker.lock(NESTED_KEY).wait_forever().await.unwrap();
                    self.work(WRITER, &lease);
                    drop(nested);
                };
                self.admitted(block_on(self.request().run(body)))?;
            }
            Caller::Drains => {
                self.is_draining.store(true, SeqCst);
                assert_eq!(block_on(self.locker.drain(HOUR)), 0);
                self.is_drained.store(true, SeqCst);
                self.assert_no_key_is_held();
            }
        }
        Some(())
    }

    fn assert_no_key_is_held(&self) {
        assert_eq!(block_on(self.locker.list("")).unwrap(), []);
    }
}

/// Polls `future` up to this many times, and returns its output if it has finished by then.
fn poll_and_drop<F: Future>(polls: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    (0..polls).find_map(|_| {
        match future
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    })
}

async fn pend_once() {
    let mut is_first = true;
    poll_fn(|cx| match std::mem::take(&mut is_first) {
        true => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
        false => Poll::Ready(()),
    })
    .await;
}

/// Runs the callers while a first holder drops its guard. Returns how many schedules were tried.
fn check(scheduler: impl Scheduler + 'static, handoff: Duration, callers: &[Caller]) -> usize {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let _timers = runtime.enter();
    let callers = callers.to_vec();
    let mut config = Config::new();
    config.stack_size = 1 << 18;
    Runner::new(scheduler, config).run(move || {
        let builder = Locker::builder("memory://").request_timeout(HOUR);
        let world = Arc::new(World {
            locker: builder.local_handoff(handoff).connect_lazy().unwrap(),
            inside: AtomicUsize::new(WRITER),
            is_draining: AtomicBool::new(false),
            is_drained: AtomicBool::new(false),
        });
        let first = block_on(world.request().into_future()).unwrap();
        let spawn = |&caller| {
            let world = world.clone();
            thread::spawn(move || world.call(caller))
        };
        let threads: Vec<_> = callers.iter().map(spawn).collect();
        world.inside.fetch_sub(WRITER, SeqCst);
        drop(first);
        for thread in threads {
            thread.join().unwrap();
        }

        // Detached bodies and kept guards may still be running.
        assert_eq!(block_on(world.locker.drain(HOUR)), 0);
        assert_eq!(world.inside.load(SeqCst), 0, "a body was cut short");
        world.assert_no_key_is_held();
        // Their threads drop their leases last, and a lease refers to its queue.
        while !world.locker.is_idle() {
            thread::yield_now();
        }
    })
}

/// Tries every schedule in which a thread that could go on is interrupted at most `limit` times.
struct BoundedPreemption {
    search: DfsScheduler,
    limit: usize,
    used: usize,
}

impl Scheduler for BoundedPreemption {
    fn new_execution(&mut self) -> Option<Schedule> {
        self.used = 0;
        self.search.new_execution()
    }

    fn next_task(
        &mut self,
        runnable: &[&Task],
        current: Option<TaskId>,
        yielding: bool,
    ) -> Option<TaskId> {
        let running = runnable.iter().find(|task| Some(task.id()) == current);
        // A thread yields to wait for the others. Choosing it again would add only endless schedules.
        if yielding && let Some(other) = runnable.iter().find(|task| Some(task.id()) != current) {
            return self.search.next_task(&[other], current, yielding);
        }
        let choices = match running {
            Some(task) if self.used == self.limit => std::slice::from_ref(task),
            _ => runnable,
        };
        let next = self.search.next_task(choices, current, yielding);
        self.used += usize::from(running.is_some() && next != current);
        next
    }

    fn next_u64(&mut self) -> u64 {
        self.search.next_u64()
    }
}

/// Checks every schedule with up to `limit` preemptions.
fn check_exhaustively(limit: usize, handoff: Duration, callers: &[Caller]) {
    let scheduler = BoundedPreemption {
        search: DfsScheduler::new(None, false),
        limit,
        used: 0,
    };
    let schedules = check(scheduler, handoff, callers);
    assert!(schedules > 100, "only {schedules} schedules");
}

fn check_randomly(handoff: Duration, callers: &[Caller]) {
    check(RandomScheduler::new_from_seed(1, 100), handoff, callers);
    check(PctScheduler::new_from_seed(1, 4, 100), handoff, callers);
}

fn cancel_at_each_step(handoff: Duration) {
    for polls in 1..=2 {
        let cancels = Caller::CancelsAfter(polls);
        check_exhaustively(3, handoff, &[cancels]);
        check_exhaustively(2, handoff, &[cancels, Caller::Releases]);
    }
}

#[test]
fn a_hand_off_through_the_store_survives_a_cancellation_at_each_step() {
    cancel_at_each_step(Duration::ZERO);
}

#[test]
fn a_local_hand_off_survives_a_cancellation_at_each_step() {
    cancel_at_each_step(HOUR);
}

#[test]
fn mixed_callers_exclude_each_other_and_all_finish_while_some_cancel() {
    use Caller::{CancelsAfter, DropsGuard, OtherTtl, Reader, Releases, TriesOnce};
    for handoff in [Duration::ZERO, HOUR] {
        for polls in 1..=3 {
            let cancels = CancelsAfter(polls);
            for callers in [
                [cancels, Releases, DropsGuard, cancels],
                [cancels, OtherTtl, Releases, TriesOnce],
                [cancels, Reader, Reader, Releases],
                [TriesOnce, TriesOnce, Reader, cancels],
            ] {
                check_randomly(handoff, &callers);
            }
        }
    }
}

#[test]
fn a_batch_of_readers_survives_cancellations_and_excludes_a_writer() {
    use Caller::{Reader, ReaderCancelsAfter, Releases};
    for polls in 1..=3 {
        let cancels = ReaderCancelsAfter(polls);
        let callers = [Reader, Reader, cancels, Reader, Reader, cancels, Releases];
        check_randomly(Duration::ZERO, &callers);
    }
}

#[test]
fn a_detached_body_keeps_its_key_to_its_end_whenever_its_caller_is_dropped() {
    for handoff in [Duration::ZERO, HOUR] {
        for caller in [
            Caller::Detaches(1),
            Caller::Detaches(2),
            Caller::DetachesNested(1),
        ] {
            check_exhaustively(1, handoff, &[caller, Caller::Releases]);
        }
    }
}

#[test]
fn a_kept_guard_holds_its_key_or_says_that_it_does_not() {
    for handoff in [Duration::ZERO, HOUR] {
        for caller in [Caller::Keeps(1), Caller::Keeps(2), Caller::KeepsLate] {
            check_exhaustively(1, handoff, &[caller, Caller::Releases]);
        }
        check_exhaustively(2, handoff, &[Caller::KeepsLate]);
    }
}

#[test]
fn a_drain_outlasts_every_body_and_leaves_no_key() {
    use Caller::{CancelsAfter, Detaches, Drains, Keeps, Nests, Releases};
    check_exhaustively(2, Duration::ZERO, &[Releases, Drains]);
    for handoff in [Duration::ZERO, HOUR] {
        for caller in [CancelsAfter(1), Detaches(1), Keeps(1), Nests] {
            check_exhaustively(1, handoff, &[caller, Drains]);
        }
    }
}

#[test]
fn detached_kept_and_cancelled_calls_exclude_each_other_with_and_without_a_drain() {
    use Caller::{CancelsAfter, Detaches, DetachesNested, Drains, Keeps, KeepsLate, Nests, Reader};
    for handoff in [Duration::ZERO, HOUR] {
        for polls in 1..=3 {
            for callers in [
                [
                    Detaches(polls),
                    Keeps(polls),
                    KeepsLate,
                    CancelsAfter(polls),
                ],
                [Detaches(polls), KeepsLate, Nests, Drains],
                [DetachesNested(polls), Keeps(polls), Reader, Drains],
            ] {
                check_randomly(handoff, &callers);
            }
        }
    }
}
