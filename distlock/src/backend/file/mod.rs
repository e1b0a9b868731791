//! `file://`: locks between the processes of one host, built on the operating system's file locks.
//!
//! Each key is a file in one directory. The file is named by the SHA-256 of the prefix and the key,
//! so that a user's text never reaches a path. The system frees a file lock when its process ends,
//! so a grant needs no expiry.
//!
//! - `handle.rs` acquires and releases a key. Its header gives the algorithm and its invariants.
//! - `record.rs` is the text in a lock file, which describes the holder.
//! - `readers.rs` records the readers of shared locks, so that `status` can name them all.
//! - `fence.rs` is the counter for fencing numbers.
//! - `os_lock.rs` wraps the system's file locks.

mod fence;
mod handle;
mod os_lock;
mod readers;
mod record;

use std::collections::HashMap;
use std::fs;
use std::future::ready;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;

use self::handle::FileHandle;
use self::os_lock::{OpenFile, lock_directory, none_if_missing, retry, store_error, try_lock};
use self::readers::Readers;
use self::record::Record;
use super::url::StoreUrl;
use super::{Backend, BackendFuture, Capabilities, LockHandle, digest};
use crate::runtime::clock::Clock;
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Status;

/// Opens the store in the URL's directory, which is created if it is missing.
pub(super) fn open(store_url: &StoreUrl, prefix: String) -> Result<Box<dyn Backend>> {
    store_url.finish()?;
    let dir = store_url.local_path()?;
    fs::create_dir_all(&dir).map_err(|cause| {
        Error::config(format!("cannot create the lock directory {dir:?}")).with_source(cause)
    })?;
    Ok(Box::new(FileBackend::new(dir, prefix)))
}

struct FileBackend {
    dir: PathBuf,
    prefix: String,
    readers: Arc<Readers>,
}

/// What was read from the file of a key that is held or is kept for `min_hold`.
struct HeldFile {
    record: Record,
    inode: Option<u64>,
}

impl FileBackend {
    fn new(dir: PathBuf, prefix: String) -> Self {
        let readers = Readers::new(&dir);
        Self {
            dir,
            prefix,
            readers,
        }
    }

    fn path(&self, key: &str) -> PathBuf {
        let name = hex::encode(digest(&self.prefix, key));
        self.dir.join(name + ".lock")
    }

    /// Reads every lock file, because a file's name does not show its key.
    fn list_held(&self, start: &str) -> io::Result<Vec<Status>> {
        let mut held = Vec::new();
        for entry in self.dir.read_dir()? {
            let path = entry?.path();
            if path.extension().is_some_and(|ending| ending == "lock")
                && let Some(found) = read_if_held(&path)?
                && let Some(key) = found.record.prefixed_key.strip_prefix(&self.prefix)
                && key.starts_with(start)
            {
                held.push((key.to_owned(), found));
            }
        }
        Ok(self.statuses(held))
    }

    /// The status of each of these keys. It reads the reader files at most once.
    fn statuses(&self, held: Vec<(String, HeldFile)>) -> Vec<Status> {
        let mut readers = match held.iter().any(|(_, found)| found.record.is_shared) {
            true => self.readers.by_inode().unwrap_or_default(),
            false => HashMap::new(),
        };
        let statuses = held.into_iter().map(|(key, HeldFile { record, inode })| {
            // If the key has been released since, another key's file may now have its inode number.
            let current = || OpenFile::open(&self.path(&key)).ok()?.inode();
            let inode = inode.filter(|_| record.is_shared && current() == inode);
            let readers = inode.and_then(|inode| readers.remove(&inode));
            record.status(&key, readers.unwrap_or_default())
        });
        statuses.collect()
    }

    fn status_if_held(&self, path: &Path, key: &str) -> io::Result<Option<Status>> {
        let held = read_if_held(path)?.map(|found| (key.to_owned(), found));
        Ok(self.statuses(Vec::from_iter(held)).pop())
    }

    /// Removes the file of a held key, and returns its status. It is pending while a release or
    /// another force release has the directory locked.
    fn remove_if_held(&self, path: &Path, key: &str) -> io::Result<Poll<Option<Status>>> {
        let Poll::Ready(_directory_lock) = lock_directory(path, Mode::Exclusive) else {
            return Ok(Poll::Pending);
        };
        let status = self.status_if_held(path, key)?;
        if status.is_some() {
            none_if_missing(fs::remove_file(path))?;
        }
        Ok(Poll::Ready(status))
    }
}

impl Backend for FileBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_fair: false,
            is_serverless: true,
            wakes_before_timeout: false,
            clock: Clock::Monotonic,
        }
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(ready(Ok(())))
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        match options.mode {
            Mode::Permits(_) => Err(Error::unsupported("permits", "file://")),
            Mode::Shared if !options.min_hold.is_zero() => {
                Err(Error::unsupported("min_hold on a shared lock", "file://"))
            }
            _ => Ok(()),
        }
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let prefixed_key = format!("{}{key}", self.prefix);
        let (path, readers) = (self.path(key), self.readers.clone());
        Arc::new(FileHandle::new(path, prefixed_key, options, readers))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        let path = self.path(key);
        let status = self.status_if_held(&path, key);
        Box::pin(ready(status.map_err(|cause| store_error(&path, cause))))
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        let held = self.list_held(start);
        Box::pin(ready(held.map_err(|cause| store_error(&self.dir, cause))))
    }

    /// Removes the key's file. The holder finds that out at its next renewal.
    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let path = self.path(key);
            retry(&path, || self.remove_if_held(&path, key)).await
        })
    }
}

/// Reads the file at `path`, if its key is held or is kept for `min_hold`.
///
/// The only way to learn whether a file is locked is to try to lock it. This tries the mode that
/// the record does not name. That mode conflicts with the holder's lock, and it lets an acquire
/// tell this brief lock from a holder's.
fn read_if_held(path: &Path) -> io::Result<Option<HeldFile>> {
    let Some(opened) = none_if_missing(OpenFile::open(path))? else {
        return Ok(None);
    };
    let (file, inode) = (opened.as_file(), opened.inode());
    let Some(mut record) = Record::read(file) else {
        return Ok(None);
    };
    let other_mode = match record.is_shared {
        true => Mode::Exclusive,
        false => Mode::Shared,
    };
    let is_kept = record.is_kept();
    record.is_released &= is_kept;
    if record.is_released || !try_lock(file, other_mode)? {
        return Ok(Some(HeldFile { record, inode }));
    }
    // Nobody had the file locked, so the record was left by a holder that is gone. One that was
    // killed, or that uses release 0.1.0, has not marked it as released.
    record.is_released = true;
    Ok(is_kept.then_some(HeldFile { record, inode }))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::backend::AcquireResult;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Dropping a handle without a release leaves the file as a killed process would.
    #[tokio::test]
    async fn a_min_hold_that_begins_after_the_grant_outlasts_the_process_and_is_never_shortened() {
        let dir = std::env::temp_dir().join(format!("distlock-{}", uuid::Uuid::new_v4()));
        fs::create_dir(&dir).unwrap();
        let prefix = String::new();
        let store = FileBackend::new(dir, prefix);
        let options = LockOptions {
            mode: Mode::Exclusive,
            ttl: HOUR,
            max_hold: None,
            min_hold: Duration::ZERO,
        };
        let handle = || store.handle(&"job".into(), &options);

        let holder = handle();
        assert!(!holder.set_min_hold(HOUR).await.unwrap());
        let granted = holder.clone().try_acquire(false).await.unwrap();
        assert!(matches!(granted, AcquireResult::Granted(_)));
        assert!(holder.set_min_hold(HOUR).await.unwrap());
        assert!(holder.set_min_hold(Duration::from_micros(1)).await.unwrap());
        assert!(holder.renew(Duration::from_micros(1)).await.unwrap());
        drop(holder);

        let status = store.status("job").await.unwrap();
        let next = handle().try_acquire(false).await.unwrap();
        fs::remove_dir_all(&store.dir).unwrap();
        assert!(status.and_then(|it| it.time_left) > Some(HOUR / 2));
        assert!(matches!(next, AcquireResult::Busy { .. }));
    }
}
