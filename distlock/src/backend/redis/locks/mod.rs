//! The four ways to keep a lock on Redis. Each folder has a `Backend` in its `mod.rs` and a
//! `LockHandle` in its module `handle`.
//!
//! | Folder | Chosen by | How it locks |
//! | --- | --- | --- |
//! | `native` | the default | `SET NX PX` and Lua scripts, with a wait queue and hand-offs |
//! | `redlock` | `redlock://` | a native handle on each of several servers, and a majority vote |
//! | `redisson` | `layout=redisson` | the hash and the unlock channel of Redisson's `RLock` |
//! | `no_scripts` | `scripts=off` | `SET NX PX`, and transactions under `WATCH` |
//!
//! A handle turns each call of the contract into a request, gives that to its deployment's router,
//! and interprets the reply. The server alone decides who holds a key. A handle reports a grant
//! only after a reply says that the key has its owner token, and it counts the lease from a time
//! before it sent that request.
//!
//! Two problems are common to all handles. `in_flight.rs` deals with an acquire that reaches the
//! server after its release, and `restore.rs` with a server that restarts without its keys.

mod in_flight;
mod native;
mod no_scripts;
mod redisson;
mod redlock;
mod restore;

use std::time::Duration;

use redis::Value;

pub(super) use self::native::Native;
pub(super) use self::no_scripts::NoScripts;
pub(super) use self::redisson::Redisson;
pub(super) use self::redlock::Redlock;

/// The longest that a waiter relies on a notification before it tries again. Such a poll makes up
/// for a lost message, and keeps the waiter's queue entry and subscription from expiring.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// How long a connection may have been waiting for a reply and still be used for a renewal. A short
/// lease would expire before the request timeout closed a dead connection.
fn renewal_stall_timeout(ttl: Duration) -> Duration {
    (ttl / 8).max(Duration::from_millis(100))
}

/// The fencing number in `reply`, or `None` if the reply says that the key is not ours.
fn fencing_number(reply: &Value) -> Option<u64> {
    match *reply {
        Value::Int(number @ 1..) => Some(number.unsigned_abs()),
        _ => None,
    }
}
