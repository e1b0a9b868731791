//! Reads and writes the entries that are stored. docs/etcd.md describes them for users.
//!
//! A lock's *directory* is `<prefix><key>/`. Each handle that holds the lock or waits for it has an
//! *entry* there, which is a key whose name has no further slash.

use std::time::Duration;

use prost::bytes::Bytes;

use super::proto::KeyValue;
use crate::runtime::clock::wall_clock;
use crate::types::options::Mode;
use crate::types::status::Holder;

pub(super) const VERSION: &str = "dl1";

/// Splits an entry's key into its directory and its name.
pub(super) fn split(key: &Bytes) -> (Bytes, Bytes) {
    let slash = key.iter().rposition(|&byte| byte == b'/');
    let at = slash.map_or(0, |at| at + 1);
    (key.slice(..at), key.slice(at..))
}

/// What an entry's owner last said about it. Only `status` reads this: the order of the entries
/// alone decides who holds the lock.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Waiting,
    Held,
    /// The body has ended, and the entry stays for `min_hold`.
    Released,
}

/// The value of an entry: `<mode> <state> <milliseconds since 1970> <pid> <host>`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Value {
    pub(super) mode: Mode,
    pub(super) state: State,
    /// When the lock was granted, by the owner's clock.
    pub(super) since: Duration,
    pub(super) holder: Holder,
}

impl Value {
    pub(super) fn encode(mode: Mode, state: State, since: Duration) -> Bytes {
        let mode = mode.stored_name();
        let state = match state {
            State::Waiting => "waiting",
            State::Held => "held",
            State::Released => "released",
        };
        let Holder { host, pid } = Holder::this_process();
        format!("{mode} {state} {} {pid} {host}", since.as_millis()).into()
    }

    fn parse(value: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(value).ok()?.splitn(5, ' ');
        Some(Self {
            mode: match fields.next()?.split_at_checked(1)? {
                ("x", "") => Mode::Exclusive,
                ("s", "") => Mode::Shared,
                ("p", permits) => Mode::Permits(permits.parse().ok().filter(|&it| it > 0)?),
                _ => return None,
            },
            state: match fields.next()? {
                "waiting" => State::Waiting,
                "held" => State::Held,
                "released" => State::Released,
                _ => return None,
            },
            since: Duration::from_millis(fields.next()?.parse().ok()?),
            holder: Holder {
                pid: fields.next()?.parse().ok()?,
                host: fields.next()?.to_owned(),
            },
        })
    }

    /// How long ago the lock was granted, if its owner has seen the grant.
    pub(super) fn held_for(&self) -> Option<Duration> {
        (self.state != State::Waiting).then(|| wall_clock().saturating_sub(self.since))
    }
}

/// An entry as it was read.
pub(super) struct Entry {
    pub(super) key: Bytes,
    pub(super) create_revision: i64,
    pub(super) mod_revision: i64,
    pub(super) lease: i64,
    /// It is `None` for an entry of etcd's own lock, or of another version of this format.
    pub(super) value: Option<Value>,
}

impl Entry {
    /// Returns `None` for a key that is not a lock's, so that other data is never listed or deleted.
    pub(super) fn parse(stored: KeyValue) -> Option<Self> {
        let name = split(&stored.key).1;
        let name = str::from_utf8(&name).ok().filter(|_| stored.lease != 0)?;
        let version = name.split_once('-').map_or("", |(version, _)| version);
        let is_distlocks = (version.strip_prefix("dl")).is_some_and(|it| it.parse::<u32>().is_ok());
        // etcd's own lock names its entry by the id of its lease.
        let is_etcds = i64::from_str_radix(name, 16) == Ok(stored.lease);
        (is_distlocks || is_etcds).then(|| Self {
            value: Value::parse(&stored.value).filter(|_| version == VERSION),
            key: stored.key,
            create_revision: stored.create_revision,
            mod_revision: stored.mod_revision,
            lease: stored.lease,
        })
    }

    /// An entry that does not tell its mode excludes everyone.
    pub(super) fn mode(&self) -> Mode {
        self.value.as_ref().map_or(Mode::Exclusive, |it| it.mode)
    }
}
