//! What processes of two releases must do together. Each case runs with either release as `a`.

use std::time::Duration;

use crate::peer::Peer;

/// `a` and `a2` run one release, and `b` and `b2` the other.
pub struct Peers<'a> {
    pub a: &'a Peer,
    pub a2: &'a Peer,
    pub b: &'a Peer,
    pub b2: &'a Peer,
}

/// A case is given a key that nothing has used.
pub type Case = fn(&Peers, &str);

const EXCLUSIVE: &str = "exclusive";
const SHARED: &str = "shared";
const PERMITS: &str = "two permits";

/// Acquires a key that is free, or that will be once a failed attempt has been cleaned up.
#[track_caller]
pub fn acquire(peer: &Peer, key: &str, kind: &str) {
    peer.request_ok(&["wait", key, kind]);
    peer.request_until(&["poll", key], "ok");
}

#[track_caller]
fn assert_waits(peer: &Peer, key: &str) {
    // Without a pause, even a waiter that is wrongly granted the lock would not have it yet.
    std::thread::sleep(Duration::from_millis(50));
    assert_eq!(peer.request(&["poll", key]), "waiting");
}

pub fn exclusion(&Peers { a, b, .. }: &Peers, key: &str) {
    acquire(a, key, EXCLUSIVE);
    b.assert_busy(key, EXCLUSIVE);
    b.request_until(&["status", key], &a.status_as_holder(0));
    a.request_ok(&["release", key]);
    b.request_until(&["status", key], "free");
    acquire(b, key, EXCLUSIVE);
    b.request_ok(&["release", key]);
}

/// The lock goes back and forth, and the fencing numbers rise with it.
pub fn hand_off(&Peers { a, b, .. }: &Peers, key: &str) {
    let mut numbers = Vec::new();
    acquire(a, key, EXCLUSIVE);
    for (holder, waiter) in [(a, b), (b, a)].repeat(3) {
        waiter.request_ok(&["wait", key, EXCLUSIVE]);
        // Two numbers, so that if each release had its own counter, the waiter's would fall behind.
        numbers.extend([holder.fence(key), holder.fence(key)]);
        assert_waits(waiter, key);
        holder.request_ok(&["release", key]);
        waiter.request_until(&["poll", key], "ok");
        holder.assert_busy(key, EXCLUSIVE);
    }
    a.request_ok(&["release", key]);
    // The numbers also rise across a time in which the key is free.
    acquire(b, key, EXCLUSIVE);
    numbers.push(b.fence(key));
    b.request_ok(&["release", key]);
    assert!(numbers.is_sorted_by(|x, y| x < y), "{numbers:?}");
}

/// Waiters of both releases share one wait queue, and both releases can count them.
pub fn queue(&Peers { a, a2, b, b2 }: &Peers, key: &str) {
    acquire(a, key, EXCLUSIVE);
    let waiters = [b, a2, b2];
    for (ahead, waiter) in waiters.into_iter().enumerate() {
        waiter.request_ok(&["wait", key, EXCLUSIVE]);
        a.request_until(&["status", key], &a.status_as_holder(ahead + 1));
    }
    let mut holder = a;
    for (served, next) in waiters.into_iter().enumerate() {
        let behind = &waiters[served + 1..];
        holder.request_ok(&["release", key]);
        next.request_until(&["poll", key], "ok");
        behind.iter().for_each(|waiter| assert_waits(waiter, key));
        holder.request_until(&["status", key], &next.status_as_holder(behind.len()));
        holder = next;
    }
    holder.request_ok(&["release", key]);
}

pub fn shared(&Peers { a, a2, b, b2 }: &Peers, key: &str) {
    acquire(a, key, SHARED);
    b.request_ok(&["try", key, SHARED]);
    a.request_ok(&["release", key]);
    a2.assert_busy(key, EXCLUSIVE);
    a2.request_ok(&["wait", key, EXCLUSIVE]);
    assert_waits(a2, key);
    b.request_ok(&["release", key]);
    a2.request_until(&["poll", key], "ok");

    b2.assert_busy(key, SHARED);
    b2.request_ok(&["wait", key, SHARED]);
    assert_waits(b2, key);
    a2.request_ok(&["release", key]);
    b2.request_until(&["poll", key], "ok");
    b2.request_ok(&["release", key]);
}

/// A reader does not overtake a writer of the other release that came first.
pub fn shared_queue(&Peers { a, a2, b, .. }: &Peers, key: &str) {
    acquire(a, key, SHARED);
    b.request_ok(&["wait", key, EXCLUSIVE]);
    a.request_until(&["status", key], &a.status_as_holder(1));
    a2.request_ok(&["wait", key, SHARED]);
    a.request_until(&["status", key], &a.status_as_holder(2));
    a.request_ok(&["release", key]);
    b.request_until(&["poll", key], "ok");
    assert_waits(a2, key);
    b.request_ok(&["release", key]);
    a2.request_until(&["poll", key], "ok");
    a2.request_ok(&["release", key]);
}

pub fn permits(&Peers { a, a2, b, b2 }: &Peers, key: &str) {
    acquire(a, key, PERMITS);
    acquire(b, key, PERMITS);
    a2.assert_busy(key, PERMITS);
    b2.assert_busy(key, PERMITS);
    b2.request_ok(&["wait", key, PERMITS]);
    assert_waits(b2, key);
    a.request_ok(&["release", key]);
    b2.request_until(&["poll", key], "ok");
    a.assert_busy(key, PERMITS);
    b.request_ok(&["release", key]);
    a.assert_busy(key, EXCLUSIVE);
    a.assert_busy(key, SHARED);
    b2.request_ok(&["release", key]);
    acquire(a, key, EXCLUSIVE);
    b.assert_busy(key, PERMITS);
    a.request_ok(&["release", key]);
}

pub fn min_hold(&Peers { a, b, .. }: &Peers, key: &str) {
    acquire(a, key, "min_hold");
    a.request_ok(&["release", key]);
    b.assert_busy(key, EXCLUSIVE);
    b.request_until(&["status", key], &a.status_as_holder(0));
    assert_eq!(b.request(&["list", key]), key);
}

/// One release lists the other's lock and force-releases it. The holder then finds its lease lost.
pub fn admin(&Peers { a, b, .. }: &Peers, key: &str) {
    acquire(a, key, EXCLUSIVE);
    let before = a.fence(key);
    assert_eq!(b.request(&["list", key]), key);
    b.request_ok(&["force-release", key]);
    acquire(b, key, EXCLUSIVE);
    assert!(b.fence(key) > before);
    let reply = a.request(&["fence", key]);
    assert!(reply.starts_with("Lost"), "{reply}");
    b.request_ok(&["release", key]);
}
