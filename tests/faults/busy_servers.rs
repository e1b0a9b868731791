//! A server that accepts connections, but rejects most commands while it loads or runs a script.

use std::io::Write;
use std::net::TcpStream;

use distlock_test_support::{
    RedisServer, assert_busy, assert_free, eventually, queue_up, soon, waiters_reach, with_option,
};

use crate::fixture::{KEY, connect};

#[tokio::test(flavor = "multi_thread")]
async fn a_waiter_that_subscribed_while_the_server_loaded_is_not_given_anothers_grant() {
    let mut server = RedisServer::start();
    let locker = connect(&with_option(&server.url(), "layout=redisson")).await;
    server.run(&["HSET", "A", "another-client:1", "1"]);
    let waiter = queue_up(&locker, "A");
    eventually("it has subscribed", async || {
        let (_, count): (String, u32) =
            server.query(&["PUBSUB", "NUMSUB", "redisson_lock__channel:{A}"]);
        count == 1
    })
    .await;
    if server.major_version() >= 7 {
        // Loading these would take at least ten seconds, but it is sped up once the waiter is back.
        server.fill(50_000);
        server.restart_loading(&RedisServer::SLOW_LOADING);
        eventually("the waiter has retried during the loading", async || {
            let errors = server.info("errorstat_LOADING");
            let count = errors
                .strip_prefix("count=")
                .map(|count| count.parse::<u32>().unwrap());
            count >= Some(3)
        })
        .await;
        server.run(&["CONFIG", "SET", "key-load-delay", "0"]);
    } else {
        server.fill(3000);
        // Redis 6.2 replies to its clients only after each 2 MB that it has loaded.
        let pad = "for n = 0, 2999 do redis.call('SETRANGE', 'filler:' .. n, 16000, 'x') end";
        server.run(&["EVAL", pad, "0"]);
        server.run(&["CONFIG", "SET", "rdbcompression", "no"]);
        server.restart_loading(&["--key-load-delay", "200"]);
    }
    server.wait_until_loaded();

    for _ in 0..20 {
        soon("B is free", assert_free(&locker, "B")).await;
    }
    assert!(!waiter.is_finished(), "it was granted a key that is held");
    server.run(&["DEL", "A"]);
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

#[tokio::test(flavor = "multi_thread")]
async fn hand_offs_work_again_after_a_busy_script_refused_the_subscription() {
    let server = RedisServer::builder().args(&["--lua-time-limit", "10"]);
    let server = server.start();
    let (holder, locker) = (connect(&server.url()).await, connect(&server.url()).await);
    let guard = holder.lock(KEY).await.unwrap();

    let mut script = TcpStream::connect(server.address()).unwrap();
    script
        .write_all(b"EVAL \"while true do end\" 0\r\n")
        .unwrap();
    let is_busy = async || server.try_query::<String>(&["PING"]).is_err();
    eventually("the server is busy", &is_busy).await;
    // This is the first use of the locker on this runtime, so it connects and subscribes now.
    let attempt = locker.lock(KEY).wait(std::time::Duration::ZERO).await;
    assert_eq!(
        attempt.unwrap_err().kind(),
        distlock::ErrorKind::Unavailable
    );
    let waiter = queue_up(&locker, KEY);
    server.run(&["SCRIPT", "KILL"]);
    eventually("the script has ended", async || !is_busy().await).await;

    // Only a waiter that is subscribed to its notifications joins the server's queue.
    waiters_reach(&holder, KEY, 1).await;
    guard.release().await.unwrap();
    assert_busy(&holder, KEY).await;
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}
