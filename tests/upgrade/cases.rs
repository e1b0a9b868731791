//! What processes of two releases must do together. Each case runs with either release as `a`.

use crate::peer::Peer;

/// `a` and `a2` run one release, and `b` and `b2` the other.
pub struct Peers<'a> {
    pub a: &'a Peer,
    pub a2: &'a Peer,
    pub b: &'a Peer,
    pub b2: &'a Peer,
}

/// It is given a key that nothing has used.
pub type Case = fn(&Peers, &str);

const EXCLUSIVE: &str = "exclusive";
const SHARED: &str = "shared";
const PERMITS: &str = "two permits";

/// Takes a key that is free, or will be once a refused attempt has been cleared away.
#[track_caller]
fn take(peer: &Peer, key: &str, kind: &str) {
    peer.tell(&["wait", key, kind]);
    peer.until(&["poll", key], "ok");
}

#[track_caller]
fn assert_waits(peer: &Peer, key: &str) {
    assert_eq!(peer.ask(&["poll", key]), "waiting");
}

pub fn exclusion(&Peers { a, b, .. }: &Peers, key: &str) {
    take(a, key, EXCLUSIVE);
    b.assert_busy(key, EXCLUSIVE);
    b.until(&["status", key], &a.as_holder(0));
    a.tell(&["release", key]);
    b.until(&["status", key], "free");
    take(b, key, EXCLUSIVE);
    b.tell(&["release", key]);
}

/// The lock goes back and forth, and the fencing numbers rise with it.
pub fn hand_off(&Peers { a, b, .. }: &Peers, key: &str) {
    let mut numbers = Vec::new();
    take(a, key, EXCLUSIVE);
    for (holder, waiter) in [(a, b), (b, a)].repeat(3) {
        waiter.tell(&["wait", key, EXCLUSIVE]);
        // Several, so that a counter of each release's own would fall behind.
        numbers.extend([holder.fence(key), holder.fence(key)]);
        assert_waits(waiter, key);
        holder.tell(&["release", key]);
        waiter.until(&["poll", key], "ok");
        holder.assert_busy(key, EXCLUSIVE);
    }
    a.tell(&["release", key]);
    // The numbers also rise across a time in which the key is free.
    take(b, key, EXCLUSIVE);
    numbers.push(b.fence(key));
    b.tell(&["release", key]);
    assert!(numbers.is_sorted_by(|x, y| x < y), "{numbers:?}");
}

/// Waiters of both releases stand in one queue, which both can count.
pub fn queue(&Peers { a, a2, b, b2 }: &Peers, key: &str) {
    take(a, key, EXCLUSIVE);
    let waiters = [b, a2, b2];
    for (ahead, waiter) in waiters.into_iter().enumerate() {
        waiter.tell(&["wait", key, EXCLUSIVE]);
        a.until(&["status", key], &a.as_holder(ahead + 1));
    }
    let mut holder = a;
    for (served, next) in waiters.into_iter().enumerate() {
        let behind = &waiters[served + 1..];
        holder.tell(&["release", key]);
        next.until(&["poll", key], "ok");
        behind.iter().for_each(|waiter| assert_waits(waiter, key));
        holder.until(&["status", key], &next.as_holder(behind.len()));
        holder = next;
    }
    holder.tell(&["release", key]);
}

pub fn shared(&Peers { a, a2, b, b2 }: &Peers, key: &str) {
    take(a, key, SHARED);
    b.tell(&["try", key, SHARED]);
    a.tell(&["release", key]);
    a2.assert_busy(key, EXCLUSIVE);
    a2.tell(&["wait", key, EXCLUSIVE]);
    assert_waits(a2, key);
    b.tell(&["release", key]);
    a2.until(&["poll", key], "ok");

    b2.assert_busy(key, SHARED);
    b2.tell(&["wait", key, SHARED]);
    assert_waits(b2, key);
    a2.tell(&["release", key]);
    b2.until(&["poll", key], "ok");
    b2.tell(&["release", key]);
}

/// A reader does not pass a writer of the other release that came first.
pub fn shared_queue(&Peers { a, a2, b, .. }: &Peers, key: &str) {
    take(a, key, SHARED);
    b.tell(&["wait", key, EXCLUSIVE]);
    a.until(&["status", key], &a.as_holder(1));
    a2.tell(&["wait", key, SHARED]);
    a.until(&["status", key], &a.as_holder(2));
    a.tell(&["release", key]);
    b.until(&["poll", key], "ok");
    assert_waits(a2, key);
    b.tell(&["release", key]);
    a2.until(&["poll", key], "ok");
    a2.tell(&["release", key]);
}

pub fn permits(&Peers { a, a2, b, b2 }: &Peers, key: &str) {
    take(a, key, PERMITS);
    take(b, key, PERMITS);
    a2.assert_busy(key, PERMITS);
    b2.assert_busy(key, PERMITS);
    b2.tell(&["wait", key, PERMITS]);
    assert_waits(b2, key);
    a.tell(&["release", key]);
    b2.until(&["poll", key], "ok");
    a.assert_busy(key, PERMITS);
    b.tell(&["release", key]);
    a.assert_busy(key, EXCLUSIVE);
    a.assert_busy(key, SHARED);
    b2.tell(&["release", key]);
    take(a, key, EXCLUSIVE);
    b.assert_busy(key, PERMITS);
    a.tell(&["release", key]);
}

pub fn min_hold(&Peers { a, b, .. }: &Peers, key: &str) {
    take(a, key, "min_hold");
    a.tell(&["release", key]);
    b.assert_busy(key, EXCLUSIVE);
}

/// One release lists and evicts the other's holder, which then finds its lease lost.
pub fn operating(&Peers { a, b, .. }: &Peers, key: &str) {
    take(a, key, EXCLUSIVE);
    let before = a.fence(key);
    assert_eq!(b.ask(&["list", key]), key);
    b.tell(&["force-release", key]);
    take(b, key, EXCLUSIVE);
    assert!(b.fence(key) > before);
    let answer = a.ask(&["fence", key]);
    assert!(answer.starts_with("Lost"), "{answer}");
    b.tell(&["release", key]);
}
