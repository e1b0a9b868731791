//! Encodes operations as Redis commands, in the wire format RESP.
//!
//! The bytes are written straight into the connection's output buffer. Doing this by hand instead
//! of through `redis::Cmd` gains about 4% in the benchmark's workload of 256 tasks.

use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use super::keys::aux_key;
use super::op::{LockOwner, Op, OpKind};
use crate::runtime::clock::wall_clock;

/// The scripts of the native format. A connection writes its batches in this order, so that a key
/// is released before another operation of the same write tries to acquire it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Script {
    Release,
    Renew,
    Lock,
}

/// The text of each script, indexed by [`Script`].
const SOURCES: [&str; 3] = [
    include_str!("scripts/release.lua"),
    include_str!("scripts/renew.lua"),
    include_str!("scripts/lock.lua"),
];

static HASHES: LazyLock<[String; 3]> =
    LazyLock::new(|| SOURCES.map(|source| sha1_smol::Sha1::from(source).digest().to_string()));

impl Script {
    pub(crate) const ALL: [Self; 3] = [Self::Release, Self::Renew, Self::Lock];

    /// The script that runs `kind`, or `None` for the plain `SET`.
    pub(crate) fn of(kind: OpKind) -> Option<Self> {
        match kind {
            OpKind::SetNx => None,
            OpKind::FastRelease => Some(Self::Release),
            OpKind::FastRenew => Some(Self::Renew),
            _ => Some(Self::Lock),
        }
    }
}

/// Writes one call of `script` that runs all of `ops`. The top of each script lists its keys and
/// arguments.
///
/// If the script `is_loaded` on the server, only its hash is sent. Otherwise its whole text is.
pub(crate) fn script_call<'a>(
    script: Script,
    ops: impl ExactSizeIterator<Item = &'a Op> + Clone,
    is_loaded: bool,
    out: &mut Vec<u8>,
) {
    let keys: usize = ops
        .clone()
        .map(|op| usize::from(op.uses_lock_key()) + op.aux_keys().count())
        .sum();
    let arguments_per_op = match script {
        Script::Release => 1,
        Script::Renew => 2,
        Script::Lock => 5,
    };
    let sends_time = script == Script::Lock;
    // The first three words are the command, the script and the number of keys.
    header(
        b'*',
        3 + keys + arguments_per_op * ops.len() + usize::from(sends_time),
        out,
    );
    let (command, text) = match is_loaded {
        true => ("EVALSHA", HASHES[script as usize].as_str()),
        false => ("EVAL", SOURCES[script as usize]),
    };
    bulk([command.as_bytes()], out);
    bulk([text.as_bytes()], out);
    number(keys as u64, out);
    for op in ops.clone() {
        let lock = op.owner.keyspace.lock_parts(&op.owner.key);
        if op.uses_lock_key() {
            bulk(lock, out);
        }
        for aux in op.aux_keys() {
            bulk([&aux_key(&lock.concat(), aux)], out);
        }
    }
    for op in ops {
        op.mark_written();
        if script == Script::Lock {
            bulk([op.kind.lua_name().as_bytes()], out);
        }
        match script {
            Script::Release => lock_value(&op.owner, out),
            _ => token(&op.owner, out),
        }
        if script == Script::Lock {
            bulk([op.owner.mode_name().as_bytes()], out);
        }
        if script != Script::Release {
            number(op.argument, out);
        }
        if script == Script::Lock {
            bulk([op.entry.as_ref().map_or(&[], |entry| &entry.member)], out);
        }
    }
    if sends_time {
        number(wall_millis(), out);
    }
}

fn wall_millis() -> u64 {
    wall_clock().as_millis() as u64
}

/// Writes `SET <lock> <token>@<time> NX PX <milliseconds>`, and remembers the time for the release.
pub(crate) fn set_nx(op: &Op, out: &mut Vec<u8>) {
    op.mark_written();
    out.extend_from_slice(b"*6\r\n$3\r\nSET\r\n");
    bulk(op.owner.keyspace.lock_parts(&op.owner.key), out);
    op.owner.set_at_ms.store(wall_millis(), Ordering::Relaxed);
    lock_value(&op.owner, out);
    out.extend_from_slice(b"$2\r\nNX\r\n$2\r\nPX\r\n");
    number(op.argument, out);
}

fn token(owner: &LockOwner, out: &mut Vec<u8>) {
    let mut serial = itoa::Buffer::new();
    bulk(owner.keyspace.token_parts(serial.format(owner.serial)), out);
}

/// Writes `<token>@<time>`, which is the lock's value if this owner's `SET` acquired it.
fn lock_value(owner: &LockOwner, out: &mut Vec<u8>) {
    let (mut serial, mut set_at_ms) = (itoa::Buffer::new(), itoa::Buffer::new());
    let [start, serial, end] = owner.keyspace.token_parts(serial.format(owner.serial));
    let set_at_ms = set_at_ms.format(owner.set_at_ms.load(Ordering::Relaxed));
    bulk([start, serial, end, b"@", set_at_ms.as_bytes()], out);
}

fn number(value: u64, out: &mut Vec<u8>) {
    bulk([itoa::Buffer::new().format(value).as_bytes()], out);
}

/// Writes the line that begins an array (`*`) or a bulk string (`$`).
fn header(kind: u8, length: usize, out: &mut Vec<u8>) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

/// Writes `parts` as one bulk string, without joining them in memory first.
fn bulk<const N: usize>(parts: [&[u8]; N], out: &mut Vec<u8>) {
    header(b'$', parts.iter().map(|part| part.len()).sum(), out);
    parts.iter().for_each(|part| out.extend_from_slice(part));
    out.extend_from_slice(b"\r\n");
}
