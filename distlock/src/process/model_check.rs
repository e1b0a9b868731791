//! Runs the real wait queue, attempt and hand-off on `memory://`, under a scheduler that may switch
//! threads at every mutex.
//!
//! No timer ever fires here, so a lost wake-up shows as a deadlock and is not hidden by a retry.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use shuttle::future::block_on;
use shuttle::scheduler::{
    DfsScheduler, PctScheduler, RandomScheduler, Schedule, Scheduler, Task, TaskId,
};
use shuttle::{Config, Runner, thread};

use crate::{ErrorKind, Guard, LockRequest, Locker};

const KEY: &str = "key";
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
    TriesOnce,
    /// Drops its future after this many polls, even if a grant has been handed off to it.
    CancelsAfter(usize),
}

fn request(locker: &Locker) -> LockRequest {
    locker.lock(KEY).wait_forever()
}

fn work(inside: &AtomicUsize, weight: usize, guard: &Guard) {
    let others = inside.fetch_add(weight, SeqCst);
    assert!(
        others < if weight == WRITER { 1 } else { WRITER },
        "two holders"
    );
    // This takes a mutex, so the scheduler may run another thread inside the body.
    assert!(guard.is_held());
    inside.fetch_sub(weight, SeqCst);
}

fn call(caller: Caller, locker: &Locker, inside: &AtomicUsize) {
    let acquire = |request: LockRequest| block_on(request.into_future());
    match caller {
        Caller::Releases => {
            let guard = acquire(request(locker)).unwrap();
            work(inside, WRITER, &guard);
            block_on(guard.release()).unwrap();
        }
        Caller::DropsGuard => work(inside, WRITER, &acquire(request(locker)).unwrap()),
        Caller::OtherTtl => work(inside, WRITER, &acquire(request(locker).ttl(HOUR)).unwrap()),
        Caller::Reader => work(inside, 1, &acquire(request(locker).shared()).unwrap()),
        Caller::TriesOnce => match acquire(request(locker).wait(Duration::ZERO)) {
            Ok(guard) => work(inside, WRITER, &guard),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Busy),
        },
        Caller::CancelsAfter(polls) => {
            let mut acquiring = pin!(request(locker).into_future());
            for _ in 0..polls {
                let poll = acquiring
                    .as_mut()
                    .poll(&mut Context::from_waker(Waker::noop()));
                if let Poll::Ready(guard) = poll {
                    return work(inside, WRITER, &guard.unwrap());
                }
            }
        }
    }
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
        let locker = builder.local_handoff(handoff).connect_lazy().unwrap();
        let inside = Arc::new(AtomicUsize::new(WRITER));
        let first = block_on(request(&locker).into_future()).unwrap();
        let spawn = |&caller| {
            let (locker, inside) = (locker.clone(), inside.clone());
            thread::spawn(move || call(caller, &locker, &inside))
        };
        let threads: Vec<_> = callers.iter().map(spawn).collect();
        inside.fetch_sub(WRITER, SeqCst);
        drop(first);
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());

        assert_eq!(block_on(locker.status(KEY)).unwrap(), None);
        assert!(locker.is_idle(), "a queue or a release is left");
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

fn cancel_at_each_step(handoff: Duration) {
    for polls in 1..=2 {
        let cancels = Caller::CancelsAfter(polls);
        for (limit, callers) in [(3, &[cancels][..]), (2, &[cancels, Caller::Releases])] {
            let scheduler = BoundedPreemption {
                search: DfsScheduler::new(None, false),
                limit,
                used: 0,
            };
            let schedules = check(scheduler, handoff, callers);
            assert!(schedules > 100, "only {schedules} schedules");
        }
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
                check(RandomScheduler::new_from_seed(1, 100), handoff, &callers);
                check(PctScheduler::new_from_seed(1, 4, 100), handoff, &callers);
            }
        }
    }
}
