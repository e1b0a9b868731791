//! Fencing numbers. One counter, in the file `fence`, serves all the keys of a directory.
//!
//! The counter is read and written only under an exclusive lock on its file. A number is never
//! less than the time in microseconds, so the numbers go on rising if the file is lost.
//!
//! Release 0.1.0 leaves a `fence` that only its owner may write. Another user replaces that file.
//! In a sticky directory it cannot, and stores its number in `fence.fallback`, which is guarded by
//! the same lock. The last number is therefore the higher of the two.

use std::io::{self, Seek, Write};
use std::path::Path;
use std::task::Poll;

use super::create::replace_file;
use super::open_file::{OpenFile, read_text};
use super::os_lock::{retry, try_lock};
use super::permissions::DirectoryPermissions;
use crate::runtime::clock::wall_clock;
use crate::types::error::Result;
use crate::types::options::Mode;

pub(super) const COUNTER: &str = "fence";
pub(super) const FALLBACK_COUNTER: &str = "fence.fallback";

/// How many numbers are skipped when the counter's file is replaced. Callers of release 0.1.0 that
/// have already opened the old file take their numbers from it, and those must stay the lower ones.
const SKIPPED_AT_REPLACEMENT: u64 = 10_000;

/// Takes the next number from the counter that is in the same directory as `lock_file`.
pub(super) async fn next_fence(lock_file: &Path) -> Result<u64> {
    let path = lock_file.with_file_name(COUNTER);
    retry(&path, || try_increment(&path)).await
}

/// Is pending while another caller has the counter locked, or if one has just replaced it.
fn try_increment(path: &Path) -> io::Result<Poll<u64>> {
    let mut counter = OpenFile::open_or_create(path)?;
    if !try_lock(counter.as_file(), Mode::Exclusive)? || !counter.confirm_at(path)? {
        return Ok(Poll::Pending);
    }
    let fallback_path = path.with_file_name(FALLBACK_COUNTER);
    let fallback = OpenFile::open(&fallback_path)?;
    let last = read(&counter)?.max(fallback.as_ref().map_or(Ok(0), read)?);
    let now = wall_clock().as_micros() as u64;
    let mut next = last.saturating_add(1).max(now);

    if counter.is_writable() {
        write(&counter, next)?;
    } else if DirectoryPermissions::of_parent(path)?.may_remove(counter.metadata()) {
        next = last.saturating_add(SKIPPED_AT_REPLACEMENT).max(now);
        replace_file(path, &next.to_string())?;
    } else {
        let mut fallback = OpenFile::open_or_create(&fallback_path)?;
        if !fallback.confirm_at(&fallback_path)? {
            return Ok(Poll::Pending);
        }
        if !fallback.is_writable() {
            // If `fence` is made writable, the fallback is no longer needed.
            return Err(counter.read_only_error(path));
        }
        write(&fallback, next)?;
    }
    Ok(Poll::Ready(next))
}

fn read(counter: &OpenFile) -> io::Result<u64> {
    Ok(read_text(counter.as_file())?.parse().unwrap_or(0))
}

fn write(counter: &OpenFile, number: u64) -> io::Result<()> {
    let (mut file, text) = (counter.as_file(), number.to_string());
    file.rewind()?;
    file.write_all(text.as_bytes())?;
    // The rest of a longer text would keep the number from being read again.
    if counter.metadata().len() > text.len() as u64 {
        file.set_len(text.len() as u64)?;
    }
    Ok(())
}
