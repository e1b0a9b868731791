//! The real line, contest and hand-over, under a scheduler that interleaves threads at every mutex.
//!
//! No timer ever fires here, so a lost wake-up shows as a deadlock, and no poll can hide it.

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
/// What a writer adds to the count of those inside; a reader adds one.
const WRITER: usize = 1000;

#[derive(Clone, Copy)]
enum Caller {
    /// Waits, then releases explicitly.
    Patient,
    /// Waits, then drops its guard.
    Dropper,
    /// Waits with other terms, so that it can inherit neither a hold nor a contest.
    Stranger,
    Reader,
    TriesOnce,
    /// Drops its future after this many polls, whatever has been passed to it meanwhile.
    Quitter(usize),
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
    // Takes a mutex, so the others get their chance to come in.
    assert!(guard.is_held());
    inside.fetch_sub(weight, SeqCst);
}

fn call(caller: Caller, locker: &Locker, inside: &AtomicUsize) {
    let take = |request: LockRequest| block_on(request.into_future());
    match caller {
        Caller::Patient => {
            let guard = take(request(locker)).unwrap();
            work(inside, WRITER, &guard);
            block_on(guard.release()).unwrap();
        }
        Caller::Dropper => work(inside, WRITER, &take(request(locker)).unwrap()),
        Caller::Stranger => work(inside, WRITER, &take(request(locker).ttl(HOUR)).unwrap()),
        Caller::Reader => work(inside, 1, &take(request(locker).shared()).unwrap()),
        Caller::TriesOnce => match take(request(locker).wait(Duration::ZERO)) {
            Ok(guard) => work(inside, WRITER, &guard),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Busy),
        },
        Caller::Quitter(polls) => {
            let mut taking = pin!(request(locker).into_future());
            for _ in 0..polls {
                let poll = taking
                    .as_mut()
                    .poll(&mut Context::from_waker(Waker::noop()));
                if let Poll::Ready(guard) = poll {
                    return work(inside, WRITER, &guard.unwrap());
                }
            }
        }
    }
}

/// The callers run beside a holder that lets go. Returns how many schedules were tried.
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
        let locker = builder.local_handoff(handoff).build().unwrap();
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
        assert!(locker.is_idle(), "a line or a release is left");
    })
}

/// Every schedule in which a thread that could go on is interrupted at most `limit` times.
struct Preempting {
    search: DfsScheduler,
    limit: usize,
    used: usize,
}

impl Scheduler for Preempting {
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
        let quitter = Caller::Quitter(polls);
        for (limit, callers) in [(3, &[quitter][..]), (2, &[quitter, Caller::Patient])] {
            let scheduler = Preempting {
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
fn a_hand_over_through_the_store_survives_a_cancellation_at_each_step() {
    cancel_at_each_step(Duration::ZERO);
}

#[test]
fn a_local_hand_over_survives_a_cancellation_at_each_step() {
    cancel_at_each_step(HOUR);
}

#[test]
fn crowds_with_quitters_exclude_each_other_and_all_finish() {
    use Caller::{Dropper, Patient, Quitter, Reader, Stranger, TriesOnce};
    for handoff in [Duration::ZERO, HOUR] {
        for polls in 1..=3 {
            let quitter = Quitter(polls);
            for callers in [
                [quitter, Patient, Dropper, quitter],
                [quitter, Stranger, Patient, TriesOnce],
                [quitter, Reader, Reader, Patient],
                [TriesOnce, TriesOnce, Reader, quitter],
            ] {
                check(RandomScheduler::new_from_seed(1, 100), handoff, &callers);
                check(PctScheduler::new_from_seed(1, 4, 100), handoff, &callers);
            }
        }
    }
}
