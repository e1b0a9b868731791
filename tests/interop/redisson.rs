//! `layout=redisson`, beside Redisson's `RLock`.

use std::sync::mpsc;
use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    Cluster, Flavor, LONG, RedisServer, TEST_TIMEOUT, assert_busy, assert_fails, eventually,
    eventually_blocking, with_option,
};

use crate::fixture::*;
use crate::peer::Peer;

struct Deployment<'a> {
    url: String,
    servers: &'a [RedisServer],
}

impl Deployment<'_> {
    fn java(&self, name: &str, ttl: Duration) -> Peer {
        Peer::java(self.servers[0].address(), name, ttl, self.servers.len() > 1)
    }

    fn subscribers(&self, name: &str) -> usize {
        let channel = match name.contains('{') {
            true => format!("redisson_lock__channel:{name}"),
            false => format!("redisson_lock__channel:{{{name}}}"),
        };
        let count = |server: &RedisServer, how| {
            let reply = server.try_query::<(String, usize)>(&["PUBSUB", how, &channel]);
            reply.map_or(0, |(_, count)| count)
        };
        let counts = self.servers.iter();
        counts
            .map(|it| count(it, "NUMSUB") + count(it, "SHARDNUMSUB"))
            .sum()
    }

    async fn check(&self) {
        let mut peer = self.java(KEY, SHORT_TTL);
        assert_exclude_each_other(&self.url, &mut peer).await;
        self.assert_redisson_keeps_renewing(&mut peer).await;
        assert_no_update_is_lost(&self.url, &mut peer).await;
        assert_each_acquires_after_the_other_is_killed(&self.url, peer).await;
        for name in ["order:8", "{user:9}:cart"] {
            let peer = self.assert_distlock_notifies_redisson(name).await;
            std::thread::scope(|scope| {
                drop(scope.spawn(|| self.assert_redisson_notifies_distlock(name, peer)))
            });
        }
    }

    async fn assert_redisson_keeps_renewing(&self, peer: &mut Peer) {
        let locker = connect(&self.url).await;
        // It locks twice, because Redisson counts re-entries in the hash that distlock reads.
        assert!(peer.request("lock").await && peer.request("lock").await);
        let past_its_ttl = locker.lock(KEY).wait(SHORT_TTL * 3 / 2).await;
        assert_fails(past_its_ttl, ErrorKind::Busy);
        assert_eq!(locker.list("").await.unwrap()[0].key, KEY);
        assert!(peer.request("unlock").await);
        assert_busy(&locker, KEY).await;
        assert!(peer.request("unlock").await);
    }

    /// Without a notification, Redisson would sleep until the `ttl` of distlock's lock had run out.
    async fn assert_distlock_notifies_redisson(&self, name: &str) -> Peer {
        let mut peer = self.java(name, LONG);
        // The first reply shows that the JVM has started.
        assert!(!peer.request("owned").await);
        let held = connect(&self.url).await.lock(name).await.unwrap();
        peer.send("lock");
        eventually("Redisson subscribes", async || self.subscribers(name) == 1).await;
        // Redisson tries once more after it has subscribed, and that try must find the lock held.
        tokio::time::sleep(SHORT_TTL / 4).await;
        assert!(!peer.has_replied());
        held.release().await.unwrap();
        assert!(peer.reply().await);
        eventually("Redisson unsubscribes", async || {
            self.subscribers(name) == 0
        })
        .await;
        peer
    }

    /// The waiter's clock is paused, so it never polls, and only a notification can wake it.
    fn assert_redisson_notifies_distlock(&self, name: &str, mut peer: Peer) {
        let (acquired, seen) = mpsc::channel();
        std::thread::scope(|scope| {
            let (stop, stopped) = mpsc::channel::<()>();
            scope.spawn(|| {
                Flavor::CurrentThread.runtime().block_on(async {
                    let locker = connect(&self.url).await;
                    tokio::time::pause();
                    // While this runs, the paused clock does not skip ahead.
                    let clock_blocker = tokio::task::spawn_blocking(move || stopped.recv());
                    tokio::select! {
                        guard = locker.lock(name) => drop(acquired.send(guard.is_ok())),
                        _ = clock_blocker => {}
                    }
                });
            });
            eventually_blocking("distlock subscribes", || self.subscribers(name) == 1);
            peer.send("unlock");
            assert_eq!(seen.recv_timeout(TEST_TIMEOUT), Ok(true));
            drop(stop);
        });
    }
}

#[tokio::test]
#[ignore = "run scripts/test-interop"]
async fn one_key_is_shared_on_one_server() {
    let servers = &[RedisServer::start()];
    let url = with_option(&servers[0].url(), "layout=redisson");
    Deployment { url, servers }.check().await;
}

#[tokio::test]
#[ignore = "run scripts/test-interop"]
async fn one_key_is_shared_on_a_cluster() {
    let cluster = Cluster::start();
    let url = with_option(&cluster.url(), "layout=redisson");
    let servers = &cluster.servers;
    Deployment { url, servers }.check().await;
}
