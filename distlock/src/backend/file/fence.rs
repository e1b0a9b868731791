//! Fencing numbers. One counter, in the file `fence`, serves all the keys of a directory.
//!
//! The counter is read and written only under an exclusive lock on its file. A number is never
//! less than the time in microseconds, so the numbers go on rising if the file is lost.

use std::io::{self, Seek, Write};
use std::path::Path;
use std::task::Poll;

use super::os_lock::{OpenFile, retry, try_lock};
use crate::runtime::clock::wall_clock;
use crate::types::error::Result;
use crate::types::options::Mode;

/// Takes the next number from the counter that is in the same directory as `lock_file`.
pub(super) async fn next_fence(lock_file: &Path) -> Result<u64> {
    let path = lock_file.with_file_name("fence");
    retry(&path, || try_increment(&path)).await
}

/// Is pending while another caller has the counter locked.
fn try_increment(path: &Path) -> io::Result<Poll<u64>> {
    let counter = OpenFile::open_or_create(path)?;
    let mut file = counter.as_file();
    if !try_lock(file, Mode::Exclusive)? {
        return Ok(Poll::Pending);
    }
    let last = io::read_to_string(file)?.parse::<u64>().unwrap_or(0);
    let next = last.saturating_add(1).max(wall_clock().as_micros() as u64);
    file.rewind()?;
    file.write_all(next.to_string().as_bytes())?;
    Ok(Poll::Ready(next))
}
