//! What is asked of every other library.

use std::time::Duration;

use distlock::{Error, Locker, distributed_lock};
use distlock_test_support::{LONG, PATIENCE, assert_busy, assert_free, queue_up, soon};

use crate::peer::Peer;
use crate::worker;

pub const KEY: &str = "coupon:7";
pub const SHORT_TTL: Duration = Duration::from_secs(2);

pub async fn connect(url: &str) -> Locker {
    let builder = Locker::builder(url).ttl(LONG).wait(PATIENCE);
    builder.request_timeout(PATIENCE).connect().await.unwrap()
}

#[distributed_lock(key = "coupon:<id>", ttl = "2s", locker = locker)]
async fn keeps_out(locker: &Locker, id: u32, peer: &mut Peer) -> Result<bool, Error> {
    tokio::time::sleep(SHORT_TTL + SHORT_TTL / 2).await;
    Ok(!peer.obey("try").await)
}

pub async fn assert_exclude_each_other(url: &str, peer: &mut Peer) {
    let locker = connect(url).await;
    assert!(keeps_out(&locker, 7, peer).await.unwrap());
    assert!(peer.obey("try").await);
    assert_busy(&locker, KEY).await;
    assert!(peer.obey("owned").await && peer.obey("unlock").await);
    assert_free(&locker, KEY).await;
}

pub async fn assert_count_together(url: &str, peer: &mut Peer) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "0").unwrap();
    let mut workers = [(); 2].map(|()| worker::counter(url, file.path()));
    for worker in &workers {
        worker.says("ready").await;
    }
    let read = || std::fs::read_to_string(&file).unwrap();
    peer.begin(&format!("count 300 {}", file.path().display()));
    distlock_test_support::eventually("the peer counts", async || read() != "0").await;
    workers.iter_mut().for_each(|worker| worker.tell("go"));
    for worker in &workers {
        worker.says("done").await;
    }
    assert!(peer.answer().await);
    assert_eq!(read(), (300 + 2 * worker::INCREMENTS).to_string());
}

/// The peer's own `ttl` must be short.
pub async fn assert_outlive_each_other(url: &str, mut peer: Peer) {
    let mut holder = worker::holder(url, SHORT_TTL);
    holder.says("holding").await;
    assert!(!peer.obey("try").await);
    peer.begin("lock");
    holder.process.kill();
    assert!(peer.answer().await);

    let waiter = queue_up(&connect(url).await, KEY);
    peer.child.process.kill();
    let guard = soon("the waiter acquires", waiter).await.unwrap();
    guard.release().await.unwrap();
}
