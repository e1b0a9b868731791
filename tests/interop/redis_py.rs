//! The default layout, beside redis-py's `Lock`.

use distlock_test_support::{LONG, RedisServer};

use crate::fixture::*;
use crate::peer::Peer;

#[tokio::test]
#[ignore = "run scripts/test-interop"]
async fn one_key_is_shared() {
    let server = RedisServer::start();
    let (url, name) = (server.url(), format!("lock:{KEY}"));
    let mut peer = Peer::python(&url, &name, LONG);
    assert_exclude_each_other(&url, &mut peer).await;
    assert_no_update_is_lost(&url, &mut peer).await;
    assert_each_acquires_after_the_other_is_killed(&url, Peer::python(&url, &name, SHORT_TTL))
        .await;
}
