//! A worker process. It takes locks until it is told to stop, then idles until its input closes,
//! so that a lease which it leaked goes on being renewed and is found.

mod broken;
mod lock;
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
use self::lock::Locks;
use self::task::{Shared, Task};
use self::unpolled::Unpolled;
use crate::history::{Event, Journal};
use crate::register::Register;
use crate::workload::Kind;

/// The lines that a worker reads.
pub(crate) const STOP: &str = "stop";
pub(crate) const STOP_POLLING: &str = "stop polling";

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
    crowd: usize,
    #[arg(long = "kind")]
    kinds: Vec<Kind>,
    #[arg(long)]
    flaw: Option<Flaw>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: Options) -> Result<()> {
    // A panic on the library's own thread would otherwise go unseen.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(101);
    }));
    let shared = Arc::new(Shared {
        locks: Locks::connect(&options.url, options.flaw).await?,
        journal: Journal::open(&options.journal)?,
        longest_pause: Duration::from_millis(options.pause_ms),
        leases: AtomicU64::new(0),
        stopping: AtomicBool::new(false),
    });
    let (sender, mut orders) = mpsc::unbounded_channel();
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
        for number in 0..kind.tasks(options.crowd) {
            let task = Task {
                kind,
                number,
                shared: shared.clone(),
                register: register.clone(),
                rng: rng.fork(),
            };
            tasks.spawn(task.run(keys.clone()));
        }
    }
    let mut unpolled = Unpolled::default();
    while !tasks.is_empty() {
        tokio::select! {
            Some(finished) = tasks.join_next() => finished??,
            Some(order) = orders.recv() => match (&*order, &shared.locks) {
                (STOP, _) => shared.stopping.store(true, Ordering::Relaxed),
                (STOP_POLLING, Locks::Real(locker)) => {
                    let count = unpolled.leave(locker, &options.kinds, &mut rng).await;
                    shared.journal.record(Event::Unpolled { count });
                }
                _ => bail!("this worker cannot {order}"),
            },
        }
    }
    if let Locks::Real(locker) = &shared.locks {
        unpolled.probe(locker, &shared.journal).await;
    }
    shared.journal.record(Event::Idle);
    std::future::pending().await
}
