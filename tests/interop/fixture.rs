//! The checks that distlock must pass together with each other library.

use std::time::Duration;

use distlock::{Error, Locker, distributed_lock};
pub use distlock_test_support::{KEY, connect};
use distlock_test_support::{assert_busy, assert_free, queue_up, soon};

use crate::peer::{Peer, wait_for_line};
use crate::worker;

pub const SHORT_TTL: Duration = Duration::from_secs(3);

/// Holds the lock for longer than its `ttl`, and then has the peer try to acquire it.
#[distributed_lock(key = "coupon:<id>", ttl = "3s", locker = locker)]
async fn peer_is_excluded(locker: &Locker, id: u32, peer: &mut Peer) -> Result<bool, Error> {
    tokio::time::sleep(SHORT_TTL + SHORT_TTL / 2).await;
    Ok(!peer.request("try").await)
}

pub async fn assert_exclude_each_other(url: &str, peer: &mut Peer) {
    let locker = connect(url).await;
    assert!(peer_is_excluded(&locker, 7, peer).await.unwrap());
    assert!(peer.request("try").await);
    assert_busy(&locker, KEY).await;
    assert!(peer.request("owned").await && peer.request("unlock").await);
    assert_free(&locker, KEY).await;
}

pub async fn assert_no_update_is_lost(url: &str, peer: &mut Peer) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "0").unwrap();
    let mut workers = [(); 2].map(|()| worker::counter(url, file.path()));
    for worker in &workers {
        wait_for_line(worker, "ready").await;
    }
    let read = || std::fs::read_to_string(&file).unwrap();
    peer.send(&format!("count 300 {}", file.path().display()));
    distlock_test_support::eventually("the peer counts", async || read() != "0").await;
    workers.iter_mut().for_each(|worker| worker.tell("go"));
    for worker in &workers {
        wait_for_line(worker, "done").await;
    }
    assert!(peer.reply().await);
    assert_eq!(read(), (300 + 2 * worker::INCREMENTS).to_string());
}

/// The peer's own `ttl` must be short.
pub async fn assert_each_acquires_after_the_other_is_killed(url: &str, mut peer: Peer) {
    let mut holder = worker::holder(url, SHORT_TTL);
    wait_for_line(&holder, "holding").await;
    assert!(!peer.request("try").await);
    peer.send("lock");
    holder.process.kill();
    assert!(peer.reply().await);

    let waiter = queue_up(&connect(url).await, KEY);
    peer.child.process.kill();
    let guard = soon("the waiter acquires", waiter).await.unwrap();
    guard.release().await.unwrap();
}
