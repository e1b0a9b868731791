//! A `min_hold` is in the store before its body starts, and nothing cuts it short.

use std::time::Duration;

use distlock_test_support::{LONG, Proxy, RedisServer, Trap, assert_busy, assert_free, eventually};

use crate::rig::{KEY, SHORT_TTL, STORED, connect};
use crate::worker;

/// Each form's options, a text in its renewals and in no earlier request, and whether it reads.
const FORMS: [(&str, &str, bool); 4] = [
    ("prefix=lock:", "Renews exclusive locks", false),
    ("prefix=lock:", "\r\n$1\r\nn\r\n", true),
    ("prefix=lock:&layout=redisson", "\r\nrenew\r\n", false),
    ("prefix=lock:&scripts=off", "UNWATCH", false),
];

fn is_kept(server: &RedisServer) -> bool {
    i128::from(server.pttl(STORED)) > (LONG / 2).as_millis() as i128
}

#[tokio::test(flavor = "multi_thread")]
async fn a_nested_min_hold_is_in_the_store_when_its_body_starts() {
    for (options, _, is_shared) in FORMS {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.address());
        let locker = connect(&format!("redis://{}?{options}", proxy.address())).await;
        let lock = || match is_shared {
            true => locker.lock(KEY).ttl(LONG / 4).shared(),
            false => locker.lock(KEY).ttl(LONG / 4),
        };
        proxy.delay(Duration::from_millis(20));
        let inner = |_| lock().min_hold(LONG).run(|_| async { is_kept(&server) });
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
            true => locker.lock(KEY).ttl(SHORT_TTL * 4).shared(),
            false => locker.lock(KEY).ttl(SHORT_TTL * 4),
        };
        proxy.trap(renewal, Trap::Stall);
        let call = lock().run(|_| async {
            proxy.sprung().await;
            let mut last = i64::MAX;
            eventually("it is renewed on a new connection", async || {
                let left = server.pttl(STORED);
                left > std::mem::replace(&mut last, left)
            })
            .await;
            let inner = lock().min_hold(LONG).run(|_| async {
                eventually("the min_hold is stored", async || is_kept(&server)).await;
                // A later renewal would put a shortened expiry right, and so hide it.
                proxy.resume_only_stalled();
                tokio::time::sleep(Duration::from_millis(500)).await;
                assert!(is_kept(&server), "{options}");
                proxy.heal();
            });
            inner.await.unwrap();
        });
        call.await.unwrap();
    };
    futures_util::future::join_all(FORMS.map(case)).await;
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
