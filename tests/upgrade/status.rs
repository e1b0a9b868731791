//! What today's `status` shows of keys that other processes hold, whichever release they run.

use distlock_test_support::{
    Flavor, RedisServer, RedlockGroup, Store, connect, eventually_blocking, with_option,
};

use crate::cases::{Peers, acquire};
use crate::in_both_directions;
use crate::peer::Peer;

/// Waits until `status` lists exactly `holders`, with `holder` among them.
#[track_caller]
fn assert_status(url: &str, key: &str, holders: &[&Peer], is_released: bool) {
    let runtime = Flavor::CurrentThread.runtime();
    let locker = runtime.block_on(connect(url));
    let mut expected = Vec::from_iter(holders.iter().map(|peer| peer.pid()));
    expected.sort_unstable();
    eventually_blocking(&format!("the holders are {expected:?}"), || {
        let status = runtime.block_on(locker.status(key)).unwrap().unwrap();
        assert!(status.holders.contains(status.holder.as_ref().unwrap()));
        let mut pids = Vec::from_iter(status.holders.iter().map(|holder| holder.pid));
        pids.sort_unstable();
        pids == expected && status.is_released == is_released
    });
}

fn file_url(dir: &tempfile::TempDir) -> String {
    format!("file://{}", dir.path().display())
}

#[test]
fn a_key_that_is_kept_for_min_hold_is_shown_as_released() {
    let (server, redlock) = (RedisServer::start(), RedlockGroup::start(3));
    let dir = tempfile::tempdir().unwrap();
    let options = [
        "prefix=a:",
        "prefix=b:&scripts=off",
        "prefix=c:&layout=redisson",
    ];
    let urls = options.map(|option| with_option(&server.url(), option));
    for url in urls.iter().chain(&[redlock.url(), file_url(&dir)]) {
        in_both_directions(url, |&Peers { a, .. }, new_key| {
            let key = &new_key();
            acquire(a, key, "min_hold");
            assert_status(url, key, &[a], false);
            a.request_ok(&["release", key]);
            assert_status(url, key, &[a], true);
        });
    }
}

#[test]
fn the_readers_of_both_releases_are_listed() {
    let (server, redlock) = (RedisServer::start(), RedlockGroup::start(3));
    let (postgres, zookeeper) = (Store::Postgres.shared(), Store::ZooKeeper.shared());
    for url in &[server.url(), redlock.url(), postgres.url(), zookeeper.url()] {
        in_both_directions(url, |&Peers { a, a2, b, .. }, new_key| {
            let key = &new_key();
            for reader in [a, b, a2] {
                acquire(reader, key, "shared");
            }
            assert_status(url, key, &[a, b, a2], false);
            a2.request_ok(&["release", key]);
            assert_status(url, key, &[a, b], false);
        });
    }
}

#[test]
fn file_lists_the_living_readers_and_an_old_one_that_came_last() {
    let dir = tempfile::tempdir().unwrap();
    let (url, key) = (&file_url(&dir), "job");
    let [first, killed, last] = [(); 3].map(|()| Peer::current(url));
    let old = Peer::of(&crate::releases::all()[0], url);
    for reader in [&first, &killed, &last] {
        acquire(reader, key, "shared");
    }
    assert_status(url, key, &[&first, &killed, &last], false);
    assert_eq!(old.request(&["status", key]), last.status_as_holder(0));
    assert_eq!(old.request(&["list", ""]), key);

    drop(killed);
    last.request_ok(&["release", key]);
    assert_status(url, key, &[&first], false);
    acquire(&old, key, "shared");
    assert_status(url, key, &[&first, &old], false);

    old.request_ok(&["release", key]);
    first.request_ok(&["release", key]);
    // The next process that has a reader removes the file of the one that was killed.
    let next = Peer::current(url);
    acquire(&next, key, "shared");
    next.request_ok(&["release", key]);
    eventually_blocking("no reader file is left", || {
        dir.path().join("readers").read_dir().unwrap().count() == 0
    });
}

#[test]
fn file_shows_the_min_hold_of_a_killed_holder_as_released() {
    let dir = tempfile::tempdir().unwrap();
    let url = &file_url(&dir);
    let holder = Peer::current(url);
    acquire(&holder, "job", "min_hold");
    drop(holder);
    let status = async { connect(url).await.status("job").await.unwrap() };
    let status = Flavor::CurrentThread.runtime().block_on(status);
    assert!(status.unwrap().is_released);
}
