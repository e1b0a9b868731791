//! The text in a lock file, which says who acquired the key and how long it must stay taken.
//!
//! ```text
//! dl1 <x or s> <since> <keep until> <pid> <host>
//! <prefixed key>
//! ```
//!
//! `x` means exclusive and `s` means shared. Times are microseconds since 1970. Each holder writes
//! the record when it acquires the key, so that of a shared lock names the one that came last.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use crate::runtime::clock::wall_clock;
use crate::types::options::Mode;
use crate::types::status::{Holder, Status};

pub(super) struct Record {
    pub(super) is_shared: bool,
    /// When the key was acquired.
    since: Duration,
    /// The end of `min_hold`, or zero if there is none. Until then the key stays taken even if
    /// nobody has the file locked.
    keep_until: Duration,
    pub(super) holder: Holder,
    pub(super) prefixed_key: String,
}

impl Record {
    /// The record of a grant that this process gets now.
    pub(super) fn new(prefixed_key: &str, mode: Mode) -> Self {
        Self {
            is_shared: mode == Mode::Shared,
            since: wall_clock(),
            keep_until: Duration::ZERO,
            holder: Holder::this_process().clone(),
            prefixed_key: prefixed_key.to_owned(),
        }
    }

    /// Returns `None` if the file is empty, cannot be read or is not in this format.
    pub(super) fn read(mut file: &File) -> Option<Self> {
        let mut text = String::new();
        file.rewind().and(file.read_to_string(&mut text)).ok()?;
        let (first_line, prefixed_key) = text.strip_prefix("dl1 ")?.split_once('\n')?;
        let mut fields = first_line.splitn(5, ' ');
        let is_shared = fields.next()? == "s";
        let mut next_time = || fields.next()?.parse().ok().map(Duration::from_micros);
        Some(Self {
            is_shared,
            since: next_time()?,
            keep_until: next_time()?,
            holder: Holder {
                pid: fields.next()?.parse().ok()?,
                host: fields.next()?.to_owned(),
            },
            prefixed_key: prefixed_key.to_owned(),
        })
    }

    pub(super) fn write(&self, mut file: &File) -> io::Result<()> {
        let (since, keep_until) = (self.since.as_micros(), self.keep_until.as_micros());
        let Holder { host, pid } = &self.holder;
        let mode = if self.is_shared { "s" } else { "x" };
        let text = format!(
            "dl1 {mode} {since} {keep_until} {pid} {host}\n{}",
            self.prefixed_key
        );
        file.rewind()?;
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64)
    }

    /// Makes the key stay taken for at least `keep` from now. It never shortens that time.
    pub(super) fn keep_for(&mut self, keep: Duration) {
        if !keep.is_zero() {
            self.keep_until = self.keep_until.max(wall_clock() + keep);
        }
    }

    /// Whether the key must still stay taken for `min_hold`.
    pub(super) fn is_kept(&self) -> bool {
        self.min_hold_left().is_some()
    }

    fn min_hold_left(&self) -> Option<Duration> {
        self.keep_until.checked_sub(wall_clock())
    }

    pub(super) fn status(&self, key: &str) -> Status {
        Status {
            key: key.to_owned(),
            held_for: wall_clock().checked_sub(self.since),
            time_left: self.min_hold_left(),
            holder: Some(self.holder.clone()),
            waiters: 0,
        }
    }
}
