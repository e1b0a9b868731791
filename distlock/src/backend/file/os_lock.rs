//! The operating system's file locks.
//!
//! Nothing here blocks on a file lock, because its holder may be frozen. A function that meets a
//! lock which others hold only for a moment returns `Poll::Pending`, and [`retry`] calls it again
//! after a pause. No waker is involved.

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::task::Poll;
use std::time::Duration;

use rustix::fs::OFlags;

use super::permissions::parent;
use crate::runtime::backoff::backoff;
use crate::runtime::timeout;
use crate::types::error::{Error, Result};
use crate::types::options::Mode;

/// The longest pause of [`retry`], before jitter.
const MAX_PAUSE: Duration = Duration::from_millis(4);

/// A lock on the lock directory, which ends when this is dropped.
pub(super) struct DirectoryLock(File);

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // A child process that is being spawned may have a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

/// Tries once to lock `file`, and returns whether it did.
pub(super) fn try_lock(file: &File, mode: Mode) -> io::Result<bool> {
    let result = match mode {
        Mode::Shared => file.try_lock_shared(),
        _ => file.try_lock(),
    };
    match result {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Tries once to lock the directory that contains `lock_file`.
///
/// A release checks that its file is still at its path, and then removes it. If a force release
/// and a new acquire came between those steps, it would remove the next holder's file. To prevent
/// that, a release locks the directory in shared mode, and a force release locks it exclusively.
///
/// This is pending while a conflicting lock is held. It returns `None` where a directory cannot be
/// locked, and the caller then goes on without this protection.
pub(super) fn lock_directory(lock_file: &Path, mode: Mode) -> Poll<Option<DirectoryLock>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let opened = rustix::fs::open(parent(lock_file), flags, rustix::fs::Mode::empty());
    let Ok(directory) = opened.map(File::from) else {
        return Poll::Ready(None);
    };
    match try_lock(&directory, mode) {
        Ok(true) => Poll::Ready(Some(DirectoryLock(directory))),
        Ok(false) => Poll::Pending,
        Err(_) => Poll::Ready(None),
    }
}

/// Calls `operation` until it is ready, with pauses that do not block the thread. It never gives
/// up, so the caller must apply a timeout. `path` is only for the error message.
pub(super) async fn retry<T>(
    path: &Path,
    operation: impl Fn() -> io::Result<Poll<T>>,
) -> Result<T> {
    let mut pauses = None;
    loop {
        if let Poll::Ready(output) = operation().map_err(|cause| store_error(path, cause))? {
            return Ok(output);
        }
        let pause = pauses.get_or_insert_with(|| backoff(MAX_PAUSE)).next();
        timeout::sleep(pause.unwrap_or(MAX_PAUSE)).await;
    }
}

/// Reports an I/O error as `Config` if a retry cannot help, and as `Unavailable` otherwise.
pub(super) fn store_error(path: &Path, cause: io::Error) -> Error {
    let message = format!("cannot use the lock file {path:?}");
    match cause.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            Error::config(message)
        }
        _ => Error::unavailable(message),
    }
    .with_source(cause)
}
