//! The operations of `scripts/lock.lua`, and how a group of them becomes one command.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::names::{Helper, helper_key};
use crate::terms::Mode;

const SOURCE: &str = include_str!("scripts/lock.lua");
static SHA: LazyLock<String> = LazyLock::new(|| sha1_smol::Sha1::from(SOURCE).digest().to_string());

/// Whose operation it is, on which lock.
pub(super) struct Subject {
    pub(super) lock: Vec<u8>,
    pub(super) token: String,
    pub(super) mode: Mode,
    /// Acquires that were submitted and might still run. The link that carries one counts it off.
    unanswered: AtomicU32,
    /// Whether any operation has been written to a connection.
    written: AtomicBool,
}

impl Subject {
    pub(super) fn new(lock: Vec<u8>, token: String, mode: Mode) -> Arc<Self> {
        Arc::new(Self {
            lock,
            token,
            mode,
            unanswered: AtomicU32::new(0),
            written: AtomicBool::new(false),
        })
    }

    pub(super) fn unanswered(&self) -> u32 {
        self.unanswered.load(Ordering::SeqCst)
    }

    pub(super) fn was_written(&self) -> bool {
        self.written.load(Ordering::SeqCst)
    }

    pub(super) fn mode_name(&self) -> std::borrow::Cow<'static, str> {
        match self.mode {
            Mode::Exclusive => "x".into(),
            Mode::Shared => "s".into(),
            Mode::Permits(permits) => format!("p{permits}").into(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Acquire = b'a' as isize,
    Release = b'r' as isize,
    /// A release that also disarms an acquire still on its way.
    Revoke = b'R' as isize,
    Renew = b'n' as isize,
    Fence = b'f' as isize,
    Status = b's' as isize,
}

pub(super) struct Op {
    verb: Verb,
    subject: Arc<Subject>,
    /// Milliseconds, or for a fence the least number to give.
    number: u64,
    entry: Option<Entry>,
}

/// A place in a lock's queue.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) member: Arc<[u8]>,
    /// A channel in the lock's slot, where the connection's own will not do.
    pub(super) shard_channel: Option<Arc<[u8]>>,
}

/// Rounded up, since an expiry must not come before the one that the holder counts on.
pub(super) fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000) as u64
}

impl Op {
    pub(super) fn new(verb: Verb, subject: &Arc<Subject>, number: u64) -> Self {
        if verb == Verb::Acquire {
            subject.unanswered.fetch_add(1, Ordering::SeqCst);
        }
        Self {
            verb,
            subject: subject.clone(),
            number,
            entry: None,
        }
    }

    pub(super) fn with_entry(mut self, entry: Option<Entry>) -> Self {
        self.entry = entry;
        self
    }

    pub(super) fn is_acquire(&self) -> bool {
        self.verb == Verb::Acquire
    }

    /// What must be subscribed to before this runs.
    pub(super) fn listens_on(&self) -> Option<&Arc<[u8]>> {
        self.entry
            .as_ref()
            .filter(|_| self.is_acquire())?
            .shard_channel
            .as_ref()
    }

    /// It has run, or never will.
    pub(super) fn settle(&self) {
        if self.is_acquire() {
            self.subject.unanswered.fetch_sub(1, Ordering::SeqCst);
        }
    }

    fn helpers(&self) -> &'static [Helper] {
        match (self.verb, self.subject.mode) {
            (Verb::Renew, Mode::Exclusive) => &[],
            (Verb::Renew, _) => &[Helper::Holders],
            (Verb::Fence, _) => &[Helper::Holders, Helper::Fence],
            _ => &[Helper::Holders, Helper::Queue],
        }
    }
}

/// Writes one call of the script: by its hash if the server `knows` it, else in full.
pub(super) fn encode<'a>(
    ops: impl Iterator<Item = &'a Op> + Clone,
    knows: bool,
    out: &mut Vec<u8>,
) {
    let keys: usize = ops.clone().map(|op| 1 + op.helpers().len()).sum();
    header(b'*', 3 + keys + 5 * ops.clone().count(), out);
    let (command, script) = if knows {
        ("EVALSHA", SHA.as_str())
    } else {
        ("EVAL", SOURCE)
    };
    bulk(command.as_bytes(), out);
    bulk(script.as_bytes(), out);
    bulk(itoa::Buffer::new().format(keys).as_bytes(), out);
    for op in ops.clone() {
        bulk(&op.subject.lock, out);
        for &helper in op.helpers() {
            bulk(&helper_key(&op.subject.lock, helper), out);
        }
    }
    for op in ops {
        op.subject.written.store(true, Ordering::SeqCst);
        bulk(&[op.verb as u8], out);
        bulk(op.subject.token.as_bytes(), out);
        bulk(op.subject.mode_name().as_bytes(), out);
        bulk(itoa::Buffer::new().format(op.number).as_bytes(), out);
        bulk(op.entry.as_ref().map_or(&[], |entry| &entry.member), out);
    }
}

fn header(kind: u8, length: usize, out: &mut Vec<u8>) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}

fn bulk(bytes: &[u8], out: &mut Vec<u8>) {
    header(b'$', bytes.len(), out);
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}
