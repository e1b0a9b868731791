//! The text in a lock file, which says who acquired the key and how long it must stay taken.
//!
//! ```text
//! dl1 <x, s or r> <since> <keep until> <pid> <host>
//! <prefixed key>
//! ```
//!
//! `x` means exclusive, `s` means shared, and `r` means an exclusive lock that has been released and
//! is kept for `min_hold`. Times are microseconds since 1970. Each holder writes the record when it
//! acquires the key, so that of a shared lock names the one that came last.
//!
//! Release 0.1.0 reads `r` as `x`, and takes the whole rest of the file for the key.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::time::Duration;

use super::open_file::read_text;
use crate::runtime::clock::wall_clock;
use crate::types::options::Mode;
use crate::types::status::{Holder, Status};

/// The `keep_until` of a reader that is in a reader file. A shared lock has no `min_hold`, and
/// release 0.1.0 takes this for one that ended long ago.
const HAS_READER_FILE: Duration = Duration::from_micros(1);

pub(super) struct Record {
    pub(super) is_shared: bool,
    /// Whether the holder has released the key, which is kept only for `min_hold`.
    pub(super) is_released: bool,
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
            is_released: false,
            since: wall_clock(),
            keep_until: Duration::ZERO,
            holder: Holder::this_process().clone(),
            prefixed_key: prefixed_key.to_owned(),
        }
    }

    /// Returns `None` if the file is empty, cannot be read or is not in this format.
    pub(super) fn read(mut file: &File) -> Option<Self> {
        file.rewind().ok()?;
        let text = read_text(file).ok()?;
        let (first_line, prefixed_key) = text.strip_prefix("dl1 ")?.split_once('\n')?;
        let mut fields = first_line.splitn(5, ' ');
        let mode = fields.next()?;
        let mut next_time = || fields.next()?.parse().ok().map(Duration::from_micros);
        Some(Self {
            is_shared: mode == "s",
            is_released: mode == "r",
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
        let mode = match (self.is_shared, self.is_released) {
            (true, _) => "s",
            (false, true) => "r",
            (false, false) => "x",
        };
        let text = format!(
            "dl1 {mode} {since} {keep_until} {pid} {host}\n{}",
            self.prefixed_key
        );
        file.rewind()?;
        file.write_all(text.as_bytes())?;
        // The file is usually new, and reading its length costs less than setting it. This gains about
        // 10% for one caller that locks one key on ext4.
        if file.metadata()?.len() > text.len() as u64 {
            file.set_len(text.len() as u64)?;
        }
        Ok(())
    }

    /// Makes the key stay taken for at least `keep` from now. It never shortens that time.
    pub(super) fn keep_for(&mut self, keep: Duration) {
        if !keep.is_zero() {
            self.keep_until = self.keep_until.max(wall_clock() + keep);
        }
    }

    pub(super) fn set_has_reader_file(&mut self) {
        self.keep_until = HAS_READER_FILE;
    }

    pub(super) fn has_reader_file(&self) -> bool {
        self.keep_until == HAS_READER_FILE
    }

    /// Whether the key must still stay taken for `min_hold`.
    pub(super) fn is_kept(&self) -> bool {
        self.min_hold_left().is_some()
    }

    fn min_hold_left(&self) -> Option<Duration> {
        self.keep_until.checked_sub(wall_clock())
    }

    /// `readers` are those in the reader files. If there are none, the record's holder is the best
    /// that is known.
    pub(super) fn status(&self, key: &str, readers: Vec<Holder>) -> Status {
        let mut holders = readers;
        if !self.has_reader_file() || holders.is_empty() {
            holders.push(self.holder.clone());
        }
        // The reader that came last may have left before the others.
        let holder = holders.iter().find(|holder| **holder == self.holder);
        Status {
            key: key.to_owned(),
            held_for: wall_clock().checked_sub(self.since),
            time_left: self.min_hold_left(),
            holder: holder.or(holders.first()).cloned(),
            holders,
            is_released: self.is_released,
            waiters: 0,
        }
    }
}
