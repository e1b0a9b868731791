//! Lockers and assertions that the tests of several stores share.

use std::collections::HashSet;
use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, Locker};
pub use distlock_test_support::{KEY, connect};
use distlock_test_support::{Space, TEST_TIMEOUT, assert_fails, builder, wait_until_empty};
use futures_util::future::try_join_all;

use crate::worker;

/// A `ttl` that a test can wait out. On ZooKeeper it selects a session timeout of 2 s.
pub const SHORT_TTL: Duration = Duration::from_secs(3);

/// The request timeout of tests that wait for a request to time out.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(3);

pub async fn try_connect(url: &str) -> Result<Locker, Error> {
    Locker::builder(url)
        .request_timeout(TEST_TIMEOUT)
        .connect()
        .await
}

pub async fn connect_with_short_timeout(url: &str) -> Locker {
    builder(url)
        .request_timeout(SHORT_TIMEOUT)
        .connect()
        .await
        .unwrap()
}

/// Asserts that connecting fails with an error that contains `cause` and not the password.
pub async fn assert_connect_fails(url: &str, kind: ErrorKind, cause: &str) {
    let error = assert_fails(try_connect(url).await, kind);
    let text = format!("{error} {error:?}");
    assert!(text.contains(cause), "{text}");
    assert!(!text.contains("secret"), "{text}");
}

pub async fn wait_for_empty_store(space: &Space) {
    wait_until_empty(|| space.locks()).await;
}

pub async fn assert_fences_differ(held: &Guard) {
    let numbers = try_join_all((0..200).map(|_| held.fence())).await.unwrap();
    assert_eq!(HashSet::<_>::from_iter(&numbers).len(), numbers.len());
    assert!(Some(&held.fence().await.unwrap()) > numbers.iter().max());
}

pub async fn assert_processes_lose_no_update(url: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "0").unwrap();
    let mut workers = [(); 3].map(|()| worker::counter(url, file.path()));
    for worker in &workers {
        worker.says("ready").await;
    }
    workers.iter_mut().for_each(|worker| worker.tell("go"));
    for worker in &workers {
        worker.says("done").await;
    }
    let total = (3 * worker::INCREMENTS).to_string();
    assert_eq!(std::fs::read_to_string(&file).unwrap(), total);
}

pub async fn assert_a_frozen_holder_does_not_go_on(url: &str) {
    let locker = connect(url).await;
    let mut holder = worker::holder(url, SHORT_TTL);
    holder.says("holding").await;
    holder.process.freeze();
    let successor = locker.lock(KEY).await.unwrap();
    holder.tell("go on");
    holder.process.thaw();
    holder.says("shut down").await;
    assert!(holder.has_said("failed Lost") && !holder.has_said("went on"));
    successor.release().await.unwrap();
}
