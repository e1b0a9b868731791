//! Today's code still offers the interface of each earlier release, and shares locks with that
//! release's processes on every store.

mod cases;
mod counter;
mod features;
mod interface;
mod peer;
mod releases;
mod status;
mod worker;

use distlock_test_support::{
    Cluster, GroupOptions, RedisServer, RedlockGroup, SentinelGroup, Store, with_option,
};

use crate::cases::*;
use crate::counter::{set_in_files, set_in_redis};
use crate::peer::Peer;

const NATIVE_REDIS_CASES: &[Case] = &[queue, shared, shared_queue, permits, min_hold, admin];

/// Calls `test` twice for each release: with that release as `a`, and with today's code as `a`.
fn in_both_directions(url: &str, mut test: impl FnMut(&Peers, &mut dyn FnMut() -> String)) {
    let mut serials = 1000..;
    // Such a key reveals a change in how keys are encoded, or in their hash tags or letter case.
    let mut new_key = || format!("Upgrade {{券}}:{}", serials.next().unwrap());
    for release in releases::all() {
        let old = [(); 2].map(|()| Peer::of(release, url));
        let new = [(); 2].map(|()| Peer::current(url));
        for ([a, a2], [b, b2]) in [(&old, &new), (&new, &old)] {
            test(&Peers { a, a2, b, b2 }, &mut new_key);
        }
    }
}

/// Runs the cases that every store must pass, and then `cases`.
fn check(url: &str, cases: &[Case]) {
    in_both_directions(url, |peers, new_key| {
        for case in [exclusion, hand_off].iter().chain(cases) {
            case(peers, &new_key());
        }
    });
}

fn check_counter(url: &str, set: impl Fn(u64)) {
    in_both_directions(url, |peers, new_key| {
        counter::assert_is_shared(peers, &new_key(), &set)
    });
}

#[test]
fn redis() {
    check(&RedisServer::start().url(), NATIVE_REDIS_CASES);
}

#[test]
fn redis_sentinel() {
    let group = SentinelGroup::start_with(&GroupOptions::steady());
    check(&group.url(), NATIVE_REDIS_CASES);
}

#[test]
fn redis_cluster() {
    check(&Cluster::start().url(), NATIVE_REDIS_CASES);
}

#[test]
fn redlock() {
    check(
        &RedlockGroup::start(3).url(),
        &[shared, permits, min_hold, admin],
    );
}

#[test]
fn redis_scripts_off() {
    let server = RedisServer::start();
    check(
        &with_option(&server.url(), "scripts=off"),
        &[min_hold, admin],
    );
}

#[test]
fn redisson() {
    let server = RedisServer::start();
    check(
        &with_option(&server.url(), "layout=redisson"),
        &[min_hold, admin],
    );
}

#[test]
fn file() {
    let dir = tempfile::tempdir().unwrap();
    let url = format!("file://{}", dir.path().display());
    check(&url, &[shared, min_hold, admin]);
}

#[test]
fn mysql() {
    check(&Store::MySql.shared().url(), &[queue]);
}

#[test]
fn postgres() {
    check(
        &Store::Postgres.shared().url(),
        &[queue, shared, shared_queue],
    );
}

#[test]
fn zookeeper() {
    let cases: &[Case] = &[queue, shared, shared_queue, permits, admin];
    check(&Store::ZooKeeper.shared().url(), cases);
}

#[test]
fn redis_has_one_fencing_counter() {
    for option in ["scripts=on", "scripts=off", "layout=redisson"] {
        let servers = [RedisServer::start()];
        let url = with_option(&servers[0].url(), option);
        check_counter(&url, |number| set_in_redis(&servers, number));
    }
    let redlock = RedlockGroup::start(3);
    check_counter(&redlock.url(), |number| {
        set_in_redis(&redlock.servers, number)
    });
}

#[test]
fn file_has_one_fencing_counter() {
    let dir = tempfile::tempdir().unwrap();
    let url = format!("file://{}", dir.path().display());
    check_counter(&url, |number| set_in_files(dir.path(), number));
}
