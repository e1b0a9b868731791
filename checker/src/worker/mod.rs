//! A worker process. It acquires locks and records what it sees until it is told to stop.
//!
//! It then stays alive until its standard input closes. A lease that distlock leaked would
//! therefore keep being renewed, and the check for leftover keys would find it.

mod body;
mod broken;
mod burst;
mod lock;
mod shared;
mod task;
mod unpolled;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use fastrand::Rng;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub use self::broken::Flaw;
use self::lock::AnyLocker;
pub(crate) use self::lock::connect;
use self::shared::Shared;
use self::task::Task;
use self::unpolled::Unpolled;
use crate::history::{Event, Journal};
use crate::register::Register;
use crate::workload::Kind;

/// The line on standard input that tells a worker to finish its tasks.
pub(crate) const STOP: &str = "stop";

/// The line that tells a worker to create waiters and stop polling them.
pub(crate) const STOP_POLLING: &str = "stop polling";

// `WorkerPool::spawn` passes these arguments.
#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    url: String,
    #[arg(long)]
    register: String,
    #[arg(long)]
    journal: PathBuf,
    #[arg(long)]
    seed: u64,
    #[arg(long)]
    pause_ms: u64,
    #[arg(long)]
    extra_tasks: usize,
    #[arg(long = "kind")]
    kinds: Vec<Kind>,
    #[arg(long)]
    flaw: Option<Flaw>,
    #[arg(long)]
    no_await_release: bool,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: Options) -> Result<()> {
    // A panic on distlock's background thread would otherwise go unnoticed.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(101);
    }));
    let shared = Arc::new(Shared {
        locker: AnyLocker::connect(&options.url, options.flaw, !options.no_await_release).await?,
        journal: Journal::open(&options.journal)?,
        max_pause: Duration::from_millis(options.pause_ms),
        next_lease: AtomicU64::new(0),
        stopping: AtomicBool::new(false),
    });
    let (sender, mut commands) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            let _ = sender.send(line);
        }
        std::process::exit(0);
    });

    let register = Register::connect(&options.register).await?;
    let mut rng = Rng::with_seed(options.seed);
    let mut tasks = JoinSet::new();
    for &kind in &options.kinds {
        let keys: Arc<[String]> = kind.keys().into();
        for number in 0..kind.tasks(options.extra_tasks) {
            let task = Task {
                kind,
                number,
                shared: shared.clone(),
                register: register.clone(),
                rng: rng.fork(),
            };
            match kind {
                Kind::Burst => tasks.spawn(burst::run(task, keys.clone())),
                _ => tasks.spawn(task.run(keys.clone())),
            };
        }
    }
    let mut unpolled = Unpolled::default();
    while !tasks.is_empty() {
        tokio::select! {
            Some(finished) = tasks.join_next() => finished??,
            Some(command) = commands.recv() => match (&*command, &shared.locker) {
                (STOP, _) => shared.stopping.store(true, Ordering::Relaxed),
                (STOP_POLLING, AnyLocker::Real(locker)) => {
                    let count = unpolled.add_waiters(locker, &options.kinds, &mut rng).await;
                    shared.journal.record(Event::Unpolled { count });
                }
                _ => bail!("this worker cannot {command}"),
            },
        }
    }
    if let AnyLocker::Real(locker) = &shared.locker {
        unpolled.check_keys_are_free(locker, &shared.journal).await;
    }
    shared.journal.record(Event::Idle);
    std::future::pending().await
}
