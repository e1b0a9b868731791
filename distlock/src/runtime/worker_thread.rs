//! A thread that runs the user's code on behalf of the background thread. If that code blocks or
//! panics here, the renewals go on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};

use once_cell::sync::OnceCell;

type Job = Box<dyn FnOnce() + Send>;

/// The thread is started for its first job, and runs its jobs in order.
pub(super) struct WorkerThread {
    name: &'static str,
    jobs: OnceCell<Sender<Job>>,
    /// Only limits the memory that jobs take, so it needs no ordering.
    backlog: AtomicUsize,
}

impl WorkerThread {
    pub(super) const fn new(name: &'static str) -> Self {
        Self {
            name,
            jobs: OnceCell::new(),
            backlog: AtomicUsize::new(0),
        }
    }

    /// How many jobs have not ended yet.
    pub(super) fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Relaxed)
    }

    /// Queues a job without waiting for it. It gives the job back if the thread cannot be started.
    pub(super) fn submit(&'static self, job: Job) -> Result<(), Job> {
        let Ok(jobs) = self.jobs.get_or_try_init(|| self.start()) else {
            return Err(job);
        };
        self.backlog.fetch_add(1, Ordering::Relaxed);
        jobs.send(job).map_err(|unsent| unsent.0)
    }

    fn start(&'static self) -> std::io::Result<Sender<Job>> {
        let (sender, jobs) = channel::<Job>();
        let run_thread = move || {
            for job in jobs {
                ignoring_panics(job);
                self.backlog.fetch_sub(1, Ordering::Relaxed);
            }
        };
        let thread = std::thread::Builder::new().name(self.name.to_owned());
        thread.spawn(run_thread).map(|_| sender)
    }
}

/// Runs `job` and discards its panic. The panic hook has reported that, and no caller could handle it.
pub(super) fn ignoring_panics(job: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(job));
}
