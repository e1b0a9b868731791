//! A thread that runs the user's code in place of the library's thread, where code that blocks or
//! panics would stop every renewal.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, channel};

use once_cell::sync::OnceCell;

type Job = Box<dyn FnOnce() + Send>;

/// It is started by its first job, and runs its jobs in order.
pub(crate) struct SideThread {
    name: &'static str,
    jobs: OnceCell<Sender<Job>>,
    backlog: AtomicUsize,
}

impl SideThread {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self {
            name,
            jobs: OnceCell::new(),
            backlog: AtomicUsize::new(0),
        }
    }

    /// How many jobs have not ended yet.
    pub(crate) fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Relaxed)
    }

    /// Never blocks. It gives the job back if the system has no thread to spare.
    pub(crate) fn submit(&'static self, job: Job) -> Result<(), Job> {
        let Ok(jobs) = self.jobs.get_or_try_init(|| self.start()) else {
            return Err(job);
        };
        self.backlog.fetch_add(1, Ordering::Relaxed);
        jobs.send(job).map_err(|unsent| unsent.0)
    }

    fn start(&'static self) -> std::io::Result<Sender<Job>> {
        let (sender, jobs) = channel::<Job>();
        let serve = move || {
            for job in jobs {
                ignoring_panics(job);
                self.backlog.fetch_sub(1, Ordering::Relaxed);
            }
        };
        let thread = std::thread::Builder::new().name(self.name.to_owned());
        thread.spawn(serve).map(|_| sender)
    }
}

/// The panic hook has reported the panic by then, and there is no caller to pass it to.
pub(crate) fn ignoring_panics(job: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(job));
}
