//! A waiter far back in a queue seldom polls, and is still served in its turn.

use distlock::Guard;
use distlock_test_support::{
    Cluster, RedisServer, RequestFault, eventually, queue_up, soon, waiters_reach,
};
use tokio::task::JoinHandle;

use crate::fixture::{Fixture, KEY, SHORT_TIMEOUT, STORED_KEY, connect};

/// Behind this many entries, a waiter polls later than any test here ends.
const DEAD_WAITERS: usize = 30_000;

/// A holder, and a queue of a live waiter, many dead ones, `extra_entries` and another live waiter.
struct LongQueue {
    holder: Guard,
    first: JoinHandle<Guard>,
    last: JoinHandle<Guard>,
}

impl LongQueue {
    async fn start(url: &str, server: &RedisServer, extra_entries: &[&str]) -> Self {
        let locker = connect(url).await;
        let holder = locker.lock(KEY).await.unwrap();
        let first = queue_up(&connect(url).await, KEY);
        waiters_reach(&locker, KEY, 1).await;
        let dead = (0..DEAD_WAITERS).map(|n| format!("x 1000 P dl1:dead:{n}:1:host nobody"));
        let mut push = redis::cmd("RPUSH");
        push.arg(queue_key(server)).arg(Vec::from_iter(dead));
        let length: usize = server.execute(push.arg(extra_entries));
        let last = queue_up(&connect(url).await, KEY);
        waiters_reach(&locker, KEY, length + 1).await;
        Self {
            holder,
            first,
            last,
        }
    }

    async fn assert_all_are_served(self) {
        self.holder.release().await.unwrap();
        for waiter in [self.first, self.last] {
            let guard = soon("the next waiter acquires", waiter).await.unwrap();
            guard.release().await.unwrap();
        }
    }
}

fn queue_key(server: &RedisServer) -> Vec<u8> {
    let is_queue = |key: &Vec<u8>| matches!(key[..], [.., 0xFF, b'q', _, _]);
    server.raw_keys().into_iter().find(is_queue).unwrap()
}

/// Waits for this many polls of any waiter.
async fn wait_for_polls(server: &RedisServer, count: usize) {
    let polls = server.calls("lpos") + count;
    eventually("they poll", async || server.calls("lpos") >= polls).await;
}

#[tokio::test]
async fn only_the_waiter_at_the_front_polls() {
    let server = RedisServer::start();
    let queue = LongQueue::start(&server.url(), &server, &[]).await;
    // A poll would put the last waiter's entry back.
    let last_entry: Vec<u8> = server.execute(redis::cmd("RPOP").arg(queue_key(&server)));
    wait_for_polls(&server, 4).await;
    let mut push = redis::cmd("RPUSH");
    let length: usize = server.execute(push.arg(queue_key(&server)).arg(last_entry));
    assert_eq!(length, DEAD_WAITERS + 2);
    // The queue would outlast the last waiter's pause even if the first one died.
    assert!(server.pttl(queue_key(&server)) > 60_000);
    queue.assert_all_are_served().await;
}

#[tokio::test]
async fn a_waiter_that_has_moved_to_the_front_is_not_held_up_by_a_frozen_one() {
    let server = RedisServer::start();
    let mut frozen = server.new_connection();
    let mut frozen = frozen.as_pubsub();
    frozen.subscribe("frozen").unwrap();
    let entry = "x 1000 P dl1:frozen:1:1:host frozen";
    let queue = LongQueue::start(&server.url(), &server, &[entry]).await;
    queue.assert_all_are_served().await;
}

#[tokio::test]
async fn on_a_cluster_a_waiter_far_back_stays_subscribed() {
    let cluster = Cluster::start();
    let server = &cluster.servers[cluster.owner(cluster.slot(STORED_KEY))];
    let queue = LongQueue::start(&cluster.url(), server, &[]).await;
    // An unused subscription would end within this time.
    wait_for_polls(server, 7).await;
    queue.assert_all_are_served().await;
}

#[tokio::test]
async fn a_second_copy_of_an_entry_is_gone_after_its_waiters_release() {
    let fx = Fixture::with_request_timeout(SHORT_TIMEOUT).await;
    let guard = fx.direct.lock(KEY).await.unwrap();
    fx.proxy.fault_on_request("x 1000 P", RequestFault::Stall);
    let waiter = queue_up(&fx.faulty, KEY);
    waiters_reach(&fx.direct, KEY, 1).await;
    fx.proxy.heal();
    waiters_reach(&fx.direct, KEY, 2).await;

    guard.release().await.unwrap();
    let next = soon("the waiter acquires", waiter).await.unwrap();
    next.release().await.unwrap();
    assert_eq!(fx.server.keys(), [""; 0]);
}
