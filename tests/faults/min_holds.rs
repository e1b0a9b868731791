//! A `min_hold` is in the store before its body starts, and nothing cuts it short.

use std::time::Duration;

use distlock_test_support::{
    LONG, Proxy, RedisServer, RequestFault, assert_busy, assert_free, eventually, wait_for_renewal,
};

use crate::fixture::{KEY, SHORT_TTL, connect, has_long_expiry};
use crate::worker;

/// The ways of storing a lock on one server. Each has its URL options, a text that appears in its
/// renewals and in no earlier request, and whether the lock is shared.
const VARIANTS: [(&str, &str, bool); 4] = [
    ("prefix=lock:", "Renews exclusive locks", false),
    ("prefix=lock:", "\r\nrenew\r\n", true),
    ("prefix=lock:&layout=redisson", "\r\nrenew\r\n", false),
    ("prefix=lock:&scripts=off", "UNWATCH", false),
];

#[tokio::test(flavor = "multi_thread")]
async fn a_nested_min_hold_is_in_the_store_when_its_body_starts() {
    for (options, _, is_shared) in VARIANTS {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.address());
        let locker = connect(&format!("redis://{}?{options}", proxy.address())).await;
        let lock = || match is_shared {
            true => locker.lock(KEY).ttl(LONG / 4).shared(),
            false => locker.lock(KEY).ttl(LONG / 4),
        };
        proxy.delay(Duration::from_millis(20));
        let inner = |_| {
            lock()
                .min_hold(LONG)
                .run(|_| async { has_long_expiry(&server) })
        };
        assert!(lock().run(inner).await.unwrap().unwrap(), "{options}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_renewal_that_arrives_late_does_not_shorten_a_min_hold() {
    let case = async |(options, renewal, is_shared)| {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.address());
        let locker = connect(&format!("redis://{}?{options}", proxy.address())).await;
        assert_free(&locker, "warm-up").await;
        let lock = || match is_shared {
            true => locker.lock(KEY).ttl(SHORT_TTL * 2).shared(),
            false => locker.lock(KEY).ttl(SHORT_TTL * 2),
        };
        proxy.fault_on_request(renewal, RequestFault::Stall);
        let call = lock().run(|_| async {
            proxy.wait_for_fault().await;
            // The next renewal gives up on the stalled connection, and uses a new one.
            wait_for_renewal(&server).await;
            let inner = lock().min_hold(LONG).run(|_| async {
                eventually("the min_hold is stored", async || has_long_expiry(&server)).await;
                // Later renewals are held, since one would correct a shortened expiry and hide it.
                let requests = || server.script_calls() + server.calls("watch");
                let before = requests();
                proxy.resume_only_stalled();
                eventually("the late renewal arrives", async || requests() > before).await;
                // Without scripts, that was only the check. Leave time for a write to follow it.
                tokio::time::sleep(Duration::from_millis(500)).await;
                assert!(has_long_expiry(&server), "{options}");
                proxy.heal();
            });
            inner.await.unwrap();
        });
        call.await.unwrap();
    };
    futures_util::future::join_all(VARIANTS.map(case)).await;
}

#[tokio::test]
async fn a_nested_min_hold_is_in_the_lock_file_when_its_body_starts() {
    let dir = tempfile::tempdir().unwrap();
    let url = format!("file://{}", dir.path().display());
    let mut worker = worker::holder_with(&url, SHORT_TTL, "nested_min_hold");
    worker.says("holding").await;
    worker.process.kill();
    assert_busy(&connect(&url).await, KEY).await;
}
