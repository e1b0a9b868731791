//! `layout=redisson`, beside Redisson's `RLock`.

use std::sync::mpsc;
use std::time::Duration;

use distlock_test_support::{
    Cluster, Flavor, LONG, PATIENCE, RedisServer, assert_busy, eventually, eventually_blocking,
    with_option,
};

use crate::peer::Peer;
use crate::rig::*;

struct Site<'a> {
    url: String,
    servers: &'a [RedisServer],
}

impl Site<'_> {
    fn java(&self, name: &str, ttl: Duration) -> Peer {
        Peer::java(self.servers[0].address(), name, ttl, self.servers.len() > 1)
    }

    fn listeners(&self, name: &str) -> usize {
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
        self.assert_its_watchdog_is_unharmed(&mut peer).await;
        assert_count_together(&self.url, &mut peer).await;
        assert_outlive_each_other(&self.url, peer).await;
        for name in ["order:8", "{user:9}:cart"] {
            let peer = self.assert_it_is_woken(name).await;
            std::thread::scope(|scope| drop(scope.spawn(|| self.assert_it_wakes_us(name, peer))));
        }
    }

    async fn assert_its_watchdog_is_unharmed(&self, peer: &mut Peer) {
        let locker = connect(&self.url).await;
        // Twice, since it counts re-entries in the hash.
        assert!(peer.obey("lock").await && peer.obey("lock").await);
        assert!(locker.lock(KEY).wait(SHORT_TTL * 2).await.is_err());
        assert_eq!(locker.list("").await.unwrap()[0].key, KEY);
        assert!(peer.obey("unlock").await);
        assert_busy(&locker, KEY).await;
        assert!(peer.obey("unlock").await);
    }

    /// Without a message it would sleep until our `ttl` had run out.
    async fn assert_it_is_woken(&self, name: &str) -> Peer {
        let mut peer = self.java(name, LONG);
        let held = connect(&self.url).await.lock(name).await.unwrap();
        peer.begin("lock");
        eventually("it listens", async || self.listeners(name) == 1).await;
        // It tries once more after subscribing.
        tokio::time::sleep(SHORT_TTL / 4).await;
        assert!(!peer.has_answered());
        held.release().await.unwrap();
        assert!(peer.answer().await);
        eventually("it stops listening", async || self.listeners(name) == 0).await;
        peer
    }

    /// The waiter's clock stands still, so it never polls.
    fn assert_it_wakes_us(&self, name: &str, mut peer: Peer) {
        let (acquired, seen) = mpsc::channel();
        std::thread::scope(|scope| {
            let (stop, stopped) = mpsc::channel::<()>();
            scope.spawn(|| {
                Flavor::CurrentThread.runtime().block_on(async {
                    let locker = connect(&self.url).await;
                    tokio::time::pause();
                    // While this runs, the paused clock does not skip ahead.
                    let anchor = tokio::task::spawn_blocking(move || stopped.recv());
                    tokio::select! {
                        guard = locker.lock(name) => drop(acquired.send(guard.is_ok())),
                        _ = anchor => {}
                    }
                });
            });
            eventually_blocking("we listen", || self.listeners(name) == 1);
            peer.begin("unlock");
            assert_eq!(seen.recv_timeout(PATIENCE), Ok(true));
            drop(stop);
        });
    }
}

#[tokio::test]
#[ignore = "run scripts/test-interop"]
async fn one_key_is_shared_on_one_server() {
    let servers = &[RedisServer::start()];
    let url = with_option(&servers[0].url(), "layout=redisson");
    Site { url, servers }.check().await;
}

#[tokio::test]
#[ignore = "run scripts/test-interop"]
async fn one_key_is_shared_on_a_cluster() {
    let cluster = Cluster::start();
    let url = with_option(&cluster.url(), "layout=redisson");
    let servers = &cluster.servers;
    Site { url, servers }.check().await;
}
