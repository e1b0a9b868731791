//! Measures how the time to join the holders of one key grows with their number.

use std::time::Instant;

use anyhow::Result;
use distlock::{Guard, Locker};
use distlock_test_support::Store;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::table::{self, number, whole};

/// Each workload's title, whether it takes permits and not shared locks, the number of `Locker`s
/// that take turns, and how many calls run at once.
const WORKLOADS: [(&str, bool, usize, usize); 4] = [
    ("readers, one after another", false, 1, 1),
    ("readers, 512 at once", false, 1, 512),
    ("permits, one after another", true, 1, 1),
    ("readers, 4 `Locker`s in turn", false, 4, 1),
];

/// Acquires one key `count` times, and returns the microseconds that each acquire took.
async fn time_for_each(
    lockers: &[Locker],
    count: usize,
    takes_permits: bool,
    at_once: usize,
) -> Result<f64> {
    let began = Instant::now();
    let acquires = lockers.iter().cycle().take(count).map(|locker| {
        let request = locker.lock("bench:holders").wait_forever();
        match takes_permits {
            true => request.permits(count).into_future(),
            false => request.shared().into_future(),
        }
    });
    let acquires = stream::iter(acquires).buffer_unordered(at_once);
    let guards: Vec<Guard> = acquires.try_collect().await?;
    let elapsed = began.elapsed();
    let releases = stream::iter(guards).map(Guard::release);
    releases.buffer_unordered(64).try_collect::<()>().await?;
    Ok(elapsed.as_secs_f64() * 1e6 / count as f64)
}

pub async fn run(count: usize) -> Result<()> {
    let space = Store::ZooKeeper.alone();
    let url = space.url();
    let lockers = try_join_all((0..4).map(|_| Locker::connect(&url))).await?;
    // The server is slow until the JVM has compiled its code.
    for _ in 0..5 {
        time_for_each(&lockers, count, false, 1).await?;
    }

    let [few, many] = [count, 10 * count].map(|it| whole(it as f64));
    table::begin(
        "Microseconds for each holder of one key on ZooKeeper",
        &format!("workload | {few} holders | {many} holders | ratio"),
    );
    for (title, takes_permits, locker_count, at_once) in WORKLOADS {
        let time = |count| time_for_each(&lockers[..locker_count], count, takes_permits, at_once);
        let (few, many) = (time(count).await?, time(10 * count).await?);
        table::row(&[title.into(), whole(few), whole(many), number(many / few)]);
    }
    Ok(())
}
