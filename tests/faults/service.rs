//! A service that starts while Redis is down, fails fast in an outage, and drains during one.

use std::time::Duration;

use distlock::{ErrorKind, Locker, distributed_lock};
use distlock_test_support::{
    LONG, Proxy, RedisServer, ReservedPort, assert_fails, assert_only_an_outage_ends_the_wait,
    assert_starts_and_degrades, builder, queue_up, soon, within,
};

use crate::fixture::{Fixture, KEY, SHORT_TIMEOUT, SHORT_TTL, connect};
use crate::logs::Logs;

const FORMS: [&str; 3] = ["", "?scripts=off", "?layout=redisson"];

#[tokio::test]
async fn a_lazy_locker_starts_while_redis_is_down_and_fails_fast() {
    let in_form = async |options| {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.address());
        let url = format!("redis://{}{options}", proxy.address());
        assert_starts_and_degrades(&proxy, &url).await;
    };
    futures_util::future::join_all(FORMS.map(in_form)).await;
}

#[tokio::test]
async fn outage_wait_does_not_shorten_the_wait_for_a_busy_lock() {
    for options in FORMS {
        let server = RedisServer::start();
        let proxy = Proxy::start(server.address());
        let holder = connect(&format!("{}{options}", server.url())).await;
        let url = format!("redis://{}{options}", proxy.address());
        assert_only_an_outage_ends_the_wait(&proxy, &url, &holder).await;
    }
}

#[test]
fn connect_lazy_needs_no_runtime_and_makes_no_request_on_any_deployment() {
    let listeners = [(); 3].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = [(); 3].map(|()| ReservedPort::any());
    let lockers = |[a, b, c]: [std::net::SocketAddr; 3]| {
        let urls = [
            format!("redis://{a}"),
            format!("redis+sentinel://{a},{b}/name"),
            format!("redis+cluster://{a},{b}"),
            format!("redlock://{a},{b},{c}"),
        ];
        let builder = |url| Locker::builder(url).request_timeout(SHORT_TIMEOUT);
        urls.map(|url| {
            builder(url)
                .outage_wait(Duration::ZERO)
                .connect_lazy()
                .unwrap()
        })
    };
    let _idle = lockers(listeners.each_ref().map(|it| it.local_addr().unwrap()));
    for locker in lockers(ports.each_ref().map(ReservedPort::address)) {
        assert_fails(
            locker.lock(KEY).wait_forever().blocking(),
            ErrorKind::Unavailable,
        );
    }
    for listener in listeners {
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().is_err(), "an idle locker connected");
    }
}

#[tokio::test]
async fn an_outage_shorter_than_outage_wait_is_waited_out() {
    let server = RedisServer::start();
    let proxy = Proxy::start(server.address());
    proxy.refuse();
    let builder = builder(&format!("redis://{}", proxy.address())).outage_wait(LONG);
    let mut waiter = queue_up(&builder.connect_lazy().unwrap(), KEY);
    assert!(
        tokio::time::timeout(Duration::from_millis(300), &mut waiter)
            .await
            .is_err()
    );
    proxy.heal();
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

#[tokio::test]
async fn a_drain_counts_a_release_that_the_store_has_not_answered_and_waits_for_it() {
    let fx = Fixture::start().await;
    let guard = fx.faulty.lock(KEY).await.unwrap();
    fx.proxy.refuse();
    drop(guard);
    assert_eq!(fx.faulty.drain(Duration::from_millis(300)).await, 1);
    fx.proxy.heal();
    assert_eq!(soon("the drain ends", fx.faulty.drain(LONG)).await, 0);
    assert_eq!(fx.server.keys(), [""; 0]);
}

#[tokio::test]
async fn release_on_err_frees_the_key_after_an_outage_that_is_longer_than_ttl() {
    #[distributed_lock(key = "form", ttl = SHORT_TTL, min_hold = "1h", release_on_err, locker = fx.faulty)]
    async fn submit(fx: &Fixture) -> anyhow::Result<()> {
        fx.proxy.refuse();
        anyhow::bail!("the body failed")
    }
    let fx = Fixture::start().await;
    assert_eq!(
        submit(&fx).await.unwrap_err().to_string(),
        "the body failed"
    );
    assert_eq!(fx.faulty.drain(SHORT_TTL * 2).await, 1);
    fx.proxy.heal();
    assert_eq!(soon("the drain ends", fx.faulty.drain(LONG)).await, 0);
    assert_eq!(fx.server.keys(), [""; 0]);
}

#[tokio::test]
async fn a_long_wait_names_the_process_that_holds_the_key() {
    let (logs, server) = (Logs::collect(), RedisServer::start());
    let (holder, locker) = (connect(&server.url()).await, connect(&server.url()).await);
    let _held = holder.lock("waited-for-long").await.unwrap();
    let holder = holder
        .status("waited-for-long")
        .await
        .unwrap()
        .unwrap()
        .holder;
    let _waiter = queue_up(&locker, "waited-for-long");
    let warning = format!(r#"key="waited-for-long" holder="{}""#, holder.unwrap());
    within("the waiter warns", LONG, async {
        while logs.levels_of(&warning) != [tracing::Level::WARN] {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    })
    .await;
}
