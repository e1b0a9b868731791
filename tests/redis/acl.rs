//! Users with few permissions. The behaviour suite also runs with the ACL lines of the manual.

use distlock::ErrorKind;
use distlock_test_support::{
    RedisServer, as_acl_user, assert_busy, assert_free, queue_up, soon, waiters_reach,
};

use crate::fixture::*;

fn server() -> RedisServer {
    let server = RedisServer::builder().socket().start();
    server.grant("With scripts");
    server
}

#[tokio::test]
async fn the_documented_acl_allows_every_command_of_a_hand_off() {
    let server = server();
    server.grant("Also for restart_grace and the eviction warning");
    server.grant("Also for a database number");
    let url = format!("{}/5", as_acl_user(&server.url()));
    let contention = Contention::start(&url, SHORT_TTL).await;
    assert_outlasts_its_ttl(&contention.guard).await;
    contention.assert_hands_off().await;
    assert_eq!(server.denials(), [""; 0]);
    assert_eq!(server.calls("publish"), 1);
}

#[tokio::test]
async fn a_user_without_channels_still_gets_a_lock_that_it_waits_for() {
    let server = server();
    server.run(&["ACL", "SETUSER", "locks", "resetchannels"]);
    let url = as_acl_user(&server.url());
    let (locker, peer) = (connect(&url).await, connect(&url).await);
    let guard = locker.lock(KEY).await.unwrap();
    let waiter = queue_up(&peer, KEY);
    waiters_reach(&peer, KEY, 1).await;
    guard.release().await.unwrap();
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

#[tokio::test]
async fn a_missing_permission_is_a_config_error_and_not_an_outage() {
    for (change, cause) in [
        ("-eval", "scripts=off"),
        ("-set", "refused"),
        ("resetkeys", "key"),
    ] {
        let server = server();
        server.run(&["ACL", "SETUSER", "locks", change]);
        let locker = connect(&as_acl_user(&server.url())).await;
        assert_fails_with(try_once(&locker, KEY).await, ErrorKind::Config, cause);
    }
}

#[tokio::test]
async fn a_socket_takes_its_user_password_and_database_as_options() {
    let server = server();
    server.run(&["ACL", "SETUSER", "locks", "+select", ">p@ss/&+"]);
    let url = format!("redis+unix://{}?user=locks&db=4", server.socket().display());
    let locker = connect(&format!("{url}&pass=p%40ss%2F%26+")).await;
    let _guard = locker.lock(KEY).await.unwrap();
    assert_busy(&connect(&format!("{}/4", server.url())).await, KEY).await;
    assert_free(&connect(&server.url()).await, KEY).await;
    assert_config_error(&format!("{url}&pass=wrong"), "WRONGPASS").await;
}
