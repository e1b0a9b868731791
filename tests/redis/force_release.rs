//! A force release is never sent twice, because the second copy would remove the next holder.

use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{
    Cluster, GroupOptions, LONG, Proxy, RedisServer, RequestFault, assert_busy, assert_fails,
    assert_fails_with, eventually,
};
use tokio::time::timeout;

use crate::fixture::{KEY, STORED_KEY, connect};

/// The URL options of each way to store a lock, and a text that only its force release contains.
const VARIANTS: [(&str, &str); 3] = [
    ("prefix=lock:", "\r\nforce_release\r\n"),
    ("prefix=lock:&layout=redisson", "\r\nforce_release\r\n"),
    ("prefix=lock:&scripts=off", "\r\nDEL\r\n"),
];

#[tokio::test(flavor = "multi_thread")]
async fn a_force_release_whose_reply_is_lost_is_not_sent_again() {
    for (options, text) in VARIANTS {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.address());
        let operator = connect(&format!("redis://{}?{options}", proxy.address())).await;
        let _stuck = operator.lock(KEY).await.unwrap();
        proxy.fault_on_request(text, RequestFault::LoseReply);
        assert_fails(operator.force_release(KEY).await, ErrorKind::Unavailable);
        assert!(!server.exists(STORED_KEY), "{options}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_force_release_whose_reply_comes_after_its_slot_has_moved_spares_the_next_holder() {
    let cluster = Cluster::start_with(&GroupOptions::steady());
    let slot = cluster.slot(STORED_KEY);
    let proxies = Vec::from_iter(cluster.servers.iter().map(|it| Proxy::start(it.address())));
    let ports = Vec::from_iter(
        (cluster.servers.iter().zip(&proxies))
            .map(|(server, proxy)| (server.address().port(), proxy.address().port())),
    );
    proxies.iter().for_each(|it| it.translate_ports(&ports));

    for (options, text) in VARIANTS {
        let old = cluster.owner(slot);
        let mut primaries = cluster.primaries().into_iter();
        let new = primaries.find(|&index| index != old).unwrap();
        let url = format!("redis+cluster://{}?{options}", proxies[new].address());
        let operator = Locker::builder(url).request_timeout(LONG);
        let operator = operator.connect().await.unwrap();
        let direct = format!("{}?{options}", cluster.url());
        let (first, second) = (connect(&direct).await, connect(&direct).await);
        let _stuck = first.lock(KEY).await.unwrap();

        let proxy = &proxies[old];
        proxy.fault_on_request(text, RequestFault::Stall);
        let (forced, next) = tokio::join!(operator.force_release(KEY), async {
            proxy.wait_for_fault().await;
            proxy.hold_replies();
            proxy.resume_only_stalled();
            let is_freed = async || !cluster.servers[old].exists(STORED_KEY);
            eventually("the force release runs", is_freed).await;
            cluster.move_slot(slot, new);
            let next = second.lock(KEY).await.unwrap();
            // A request gets a reply only once it goes to the new owner.
            eventually("the operator learns of the move", async || {
                let status = timeout(Duration::from_millis(500), operator.status(KEY));
                matches!(status.await, Ok(Ok(Some(_))))
            })
            .await;
            proxy.heal();
            next
        });
        assert_busy(&operator, KEY).await;
        assert_fails_with(forced, ErrorKind::Unavailable, "the primary has changed");
        next.release().await.unwrap();
    }
}
