//! What the cases share.

use std::collections::HashSet;
use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, Locker};
use distlock_test_support::{LONG, PATIENCE, Space, assert_fails, eventually};
use futures_util::future::try_join_all;

pub const KEY: &str = "coupon:7";

/// Short enough to outlast, and long enough to renew on a loaded machine.
pub const SHORT_TTL: Duration = Duration::from_secs(2);

pub async fn try_connect(url: &str) -> Result<Locker, Error> {
    let builder = Locker::builder(url).ttl(LONG).wait(PATIENCE);
    builder.request_timeout(PATIENCE).connect().await
}

pub async fn connect(url: &str) -> Locker {
    try_connect(url).await.unwrap()
}

pub async fn assert_refused(url: &str, kind: ErrorKind, cause: &str) {
    let error = assert_fails(try_connect(url).await, kind);
    let text = format!("{error} {error:?}");
    assert!(text.contains(cause), "{text}");
    assert!(!text.contains("secret"), "{text}");
}

pub async fn store_empties(space: &Space) {
    eventually("no lock is left", async || space.locks().is_empty()).await;
}

pub async fn assert_fences_differ(held: &Guard) {
    let numbers = try_join_all((0..200).map(|_| held.fence())).await.unwrap();
    assert_eq!(HashSet::<_>::from_iter(&numbers).len(), numbers.len());
    assert!(Some(&held.fence().await.unwrap()) > numbers.iter().max());
}
