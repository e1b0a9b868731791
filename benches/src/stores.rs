//! Compares the throughput of each store with that of Redis, from one process.

mod holders;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use distlock::{Locker, distributed_lock};
use distlock_test_support::{LeaseTable, RedisServer, Store, with_option};
use futures_util::future::try_join_all;

use crate::stats::median;
use crate::table::{self, whole};

const ROUNDS: usize = 5;
const WINDOW: Duration = Duration::from_secs(1);

/// Each workload's title, its number of `Locker`s, the tasks for each `Locker`, and whether all
/// tasks use the same key.
const WORKLOADS: [(&str, usize, usize, bool); 3] = [
    ("1 task", 1, 1, false),
    ("64 tasks, a key each", 1, 64, false),
    ("4 `Locker`s, one key", 4, 1, true),
];

#[derive(clap::Args)]
pub struct Options {
    /// Times N and 10 N holders of one key on ZooKeeper, in place of the throughput
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    holders: Option<u16>,
}

#[distributed_lock(key = "bench:<key>", wait = "forever", locker = locker)]
async fn critical_section(locker: &Locker, key: usize, is_inside: &AtomicBool) -> Result<()> {
    ensure!(!is_inside.swap(true, SeqCst), "two holders at once");
    tokio::task::yield_now().await;
    is_inside.store(false, SeqCst);
    Ok(())
}

/// Runs `tasks` tasks on each locker for one [`WINDOW`], and returns the locks per second.
async fn rate(lockers: &[Locker], tasks: usize, is_contended: bool) -> Result<f64> {
    let (began, shared_flag) = (Instant::now(), Arc::<AtomicBool>::default());
    let callers = lockers
        .iter()
        .flat_map(|locker| std::iter::repeat_n(locker, tasks));
    let tasks = callers.enumerate().map(|(task, locker)| {
        let (key, is_inside) = if is_contended {
            (0, shared_flag.clone())
        } else {
            (task, Arc::default())
        };
        let locker = locker.clone();
        tokio::spawn(async move {
            let mut count = 0.0;
            while began.elapsed() < WINDOW {
                critical_section(&locker, key, &is_inside).await?;
                count += 1.0;
            }
            anyhow::Ok(count)
        })
    });
    let count: Result<f64> = try_join_all(tasks).await?.into_iter().sum();
    Ok(count? / began.elapsed().as_secs_f64())
}

#[tokio::main]
pub async fn run(options: &Options) -> Result<()> {
    if let Some(count) = options.holders {
        return holders::run(count.into()).await;
    }
    let (redis, dir) = (RedisServer::start(), tempfile::tempdir()?);
    let spaces = [Store::MySql, Store::Postgres, Store::ZooKeeper, Store::Etcd].map(Store::alone);
    let tables = [Store::MySql, Store::Postgres].map(|store| LeaseTable::on(store.alone()));
    tables.iter().for_each(LeaseTable::sync_commits);
    let urls = [
        ("Redis", redis.url()),
        (
            "Redis, `layout=redisson`",
            with_option(&redis.url(), "layout=redisson"),
        ),
        ("MariaDB, session locks", spaces[0].url()),
        ("PostgreSQL, session locks", spaces[1].url()),
        ("MariaDB, lease table", tables[0].url()),
        ("PostgreSQL, lease table", tables[1].url()),
        ("etcd", spaces[3].url()),
        ("ZooKeeper", spaces[2].url()),
        ("`file://`", format!("file://{}", dir.path().display())),
    ];
    let mut lockers = Vec::new();
    for (_, url) in &urls {
        lockers.push(try_join_all((0..4).map(|_| Locker::connect(url))).await?);
    }

    let mut rates = vec![WORKLOADS.map(|_| Vec::new()); urls.len()];
    // The first round is a warm-up.
    for round in 0..=ROUNDS {
        eprintln!("round {round} of {ROUNDS}");
        for (index, (_, count, tasks, is_contended)) in WORKLOADS.into_iter().enumerate() {
            for (lockers, rates) in lockers.iter().zip(&mut rates) {
                let rate = rate(&lockers[..count], tasks, is_contended).await?;
                rates[index].extend((round > 0).then_some(rate));
            }
        }
    }

    let titles = WORKLOADS.map(|(title, ..)| title).join(" | ");
    table::begin(
        "Locks per second, and as a share of Redis's",
        &format!("store | {titles}"),
    );
    let medians = Vec::from_iter(rates.into_iter().map(|rates| rates.map(median)));
    for ((name, _), row) in urls.iter().zip(&medians) {
        let cell = |(rate, redis): (&f64, &f64)| format!("{} ({:.2})", whole(*rate), rate / redis);
        let cells = row.iter().zip(&medians[0]).map(cell);
        table::row(&Vec::from_iter([name.to_string()].into_iter().chain(cells)));
    }
    Ok(())
}
