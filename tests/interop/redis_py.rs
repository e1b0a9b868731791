//! The default layout, beside redis-py's `Lock`.

use distlock_test_support::{LONG, RedisServer};

use crate::peer::Peer;
use crate::rig::*;

#[tokio::test]
#[ignore = "run scripts/test-interop"]
async fn one_key_is_shared() {
    let server = RedisServer::start();
    let (url, name) = (server.url(), format!("lock:{KEY}"));
    let mut peer = Peer::python(&url, &name, LONG);
    assert_exclude_each_other(&url, &mut peer).await;
    assert_count_together(&url, &mut peer).await;
    assert_outlive_each_other(&url, Peer::python(&url, &name, SHORT_TTL)).await;
}
