//! Operations as the bytes of a command.

use std::sync::LazyLock;
use std::sync::atomic::Ordering;

use super::keys::helper_key;
use super::op::{Op, Subject, Verb};
use crate::runtime::clock::wall_clock;

/// In the order in which one write sends them: what frees a key goes before what asks for it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Script {
    Release,
    Renew,
    Lock,
}

const SOURCES: [&str; 3] = [
    include_str!("scripts/release.lua"),
    include_str!("scripts/renew.lua"),
    include_str!("scripts/lock.lua"),
];
static HASHES: LazyLock<[String; 3]> =
    LazyLock::new(|| SOURCES.map(|source| sha1_smol::Sha1::from(source).digest().to_string()));

impl Script {
    pub(crate) const ALL: [Self; 3] = [Self::Release, Self::Renew, Self::Lock];

    /// `None` for a plain command.
    pub(crate) fn of(verb: Verb) -> Option<Self> {
        match verb {
            Verb::Take => None,
            Verb::Free => Some(Self::Release),
            Verb::Extend => Some(Self::Renew),
            _ => Some(Self::Lock),
        }
    }
}

/// Writes one call of `script`: by its hash if the server `knows` it, else in full.
pub(crate) fn call<'a>(
    script: Script,
    ops: impl ExactSizeIterator<Item = &'a Op> + Clone,
    knows: bool,
    out: &mut Vec<u8>,
) {
    let keys: usize = ops
        .clone()
        .map(|op| usize::from(op.names_lock()) + op.helpers().len())
        .sum();
    let arguments = [1, 2, 5][script as usize];
    let is_dated = script == Script::Lock;
    header(
        b'*',
        3 + keys + arguments * ops.len() + usize::from(is_dated),
        out,
    );
    let (command, text) = match knows {
        true => ("EVALSHA", HASHES[script as usize].as_str()),
        false => ("EVAL", SOURCES[script as usize]),
    };
    bulk([command.as_bytes()], out);
    bulk([text.as_bytes()], out);
    number(keys as u64, out);
    for op in ops.clone() {
        let lock = op.subject.names.lock_parts(&op.subject.key);
        if op.names_lock() {
            bulk(lock, out);
        }
        for &helper in op.helpers() {
            bulk([&helper_key(&lock.concat(), helper)], out);
        }
    }
    for op in ops {
        op.mark_written();
        if script == Script::Lock {
            bulk([op.verb.lua_name().as_bytes()], out);
        }
        match script {
            Script::Release => value(&op.subject, out),
            _ => token(&op.subject, out),
        }
        if script == Script::Lock {
            bulk([op.subject.mode_name().as_bytes()], out);
        }
        if script != Script::Release {
            number(op.number, out);
        }
        if script == Script::Lock {
            bulk([op.entry.as_ref().map_or(&[], |entry| &entry.member)], out);
        }
    }
    if is_dated {
        number(wall_millis(), out);
    }
}

fn wall_millis() -> u64 {
    wall_clock().as_millis() as u64
}

pub(crate) fn set_if_absent(op: &Op, out: &mut Vec<u8>) {
    op.mark_written();
    out.extend_from_slice(b"*6\r\n$3\r\nSET\r\n");
    bulk(op.subject.names.lock_parts(&op.subject.key), out);
    op.subject.since.store(wall_millis(), Ordering::Relaxed);
    value(&op.subject, out);
    out.extend_from_slice(b"$2\r\nNX\r\n$2\r\nPX\r\n");
    number(op.number, out);
}

fn token(subject: &Subject, out: &mut Vec<u8>) {
    let mut serial = itoa::Buffer::new();
    bulk(
        subject.names.token_parts(serial.format(subject.serial)),
        out,
    );
}

fn value(subject: &Subject, out: &mut Vec<u8>) {
    let (mut serial, mut since) = (itoa::Buffer::new(), itoa::Buffer::new());
    let [start, serial, end] = subject.names.token_parts(serial.format(subject.serial));
    let since = since.format(subject.since.load(Ordering::Relaxed));
    bulk([start, serial, end, b"@", since.as_bytes()], out);
}

fn number(value: u64, out: &mut Vec<u8>) {
    bulk([itoa::Buffer::new().format(value).as_bytes()], out);
}

fn header(kind: u8, length: usize, out: &mut Vec<u8>) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

fn bulk<const N: usize>(parts: [&[u8]; N], out: &mut Vec<u8>) {
    header(b'$', parts.iter().map(|part| part.len()).sum(), out);
    parts.iter().for_each(|part| out.extend_from_slice(part));
    out.extend_from_slice(b"\r\n");
}
