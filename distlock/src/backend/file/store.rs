//! The store itself, with the calls that inspect a key or take it from its holder.

use std::collections::HashMap;
use std::fs;
use std::future::ready;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;

use super::doctor::diagnose;
use super::handle::{FileHandle, is_lock_file, lock_file_name};
use super::open_file::{OpenFile, is_trusted_link, none_if_missing};
use super::os_lock::{lock_directory, retry, store_error, try_lock};
use super::permissions::{DirectoryPermissions, refusal};
use super::readers::Readers;
use super::record::Record;
use crate::backend::url::StoreUrl;
use crate::backend::{Backend, BackendFuture, Capabilities, LockHandle};
use crate::runtime::clock::Clock;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Status;

/// Opens the store in the URL's directory, which is created if it is missing. It then gets its mode
/// from the umask, since whoever may write to it can hold up or break every lock.
pub(in crate::backend) fn open(store_url: &StoreUrl, prefix: String) -> Result<Box<dyn Backend>> {
    store_url.finish()?;
    let dir = store_url.local_path()?;
    fs::create_dir_all(&dir).map_err(|cause| {
        Error::config(format!("cannot create the lock directory {dir:?}"))
            .with_source(cause)
            .with_note("create it so that this user may write to it, or use another directory")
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
    inode: u64,
    /// Whether a holder may have been unable to write the record, and is in a reader file instead.
    may_be_outdated: bool,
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
        self.dir.join(lock_file_name(&self.prefix, key))
    }

    /// Reads every lock file, because a file's name does not show its key.
    fn list_held(&self, start: &str) -> io::Result<Vec<Status>> {
        let mut held = Vec::new();
        let entries = self.dir.read_dir().map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => refusal(format!(
                "{error}; give this user read permission on the directory"
            )),
            _ => error,
        })?;
        for entry in entries {
            let entry = entry?;
            let path = entry.path();
            // An entry of another type is no key's file, and must not keep the keys from being listed.
            let is_file = |it: fs::Metadata| it.is_file() || is_trusted_link(&path, &it);
            if is_lock_file(&path)
                && none_if_missing(entry.metadata())?.is_some_and(is_file)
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
        let has_readers = |found: &HeldFile| found.record.is_shared || found.may_be_outdated;
        let mut readers = match held.iter().any(|(_, found)| has_readers(found)) {
            true => self.readers.by_inode().unwrap_or_default(),
            false => HashMap::new(),
        };
        let statuses = held.into_iter().map(|(key, found)| {
            // If the key has been released since, another key's file may now have its inode number.
            let is_current =
                || fs::metadata(self.path(&key)).is_ok_and(|it| it.ino() == found.inode);
            let readers = readers
                .remove(&found.inode)
                .filter(|_| has_readers(&found) && is_current());
            let mut status = found.record.status(&key, readers.unwrap_or_default());
            if found.may_be_outdated && !status.holders.contains(&found.record.holder) {
                status.held_for = None;
            }
            status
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
        let Some(status) = self.status_if_held(path, key)? else {
            return Ok(Poll::Ready(None));
        };
        match none_if_missing(fs::remove_file(path)) {
            Ok(_) => Ok(Poll::Ready(Some(status))),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                let directory = DirectoryPermissions::read(&self.dir)?;
                directory.check_writable()?;
                match directory.is_sticky() {
                    true => Ok(end_min_hold(path, &status)?.map(|()| Some(status))),
                    false => Err(error),
                }
            }
            Err(error) => Err(error),
        }
    }
}

/// The force release of another user's file in a sticky directory. The file cannot be removed, so
/// this works only for a key that nobody has locked, and erases its record.
fn end_min_hold(path: &Path, status: &Status) -> io::Result<Poll<()>> {
    let Some(mut opened) = OpenFile::open_for_update(path)? else {
        return Ok(Poll::Pending);
    };
    let owner = opened.metadata().uid();
    if status.is_released {
        if !try_lock(opened.as_file(), Mode::Exclusive)? || !opened.confirm_at(path)? {
            return Ok(Poll::Pending);
        }
        if opened.is_writable() {
            return opened.as_file().set_len(0).map(Poll::Ready);
        }
    }
    Err(refusal(format!(
        "the directory is sticky, so this user cannot remove a file of user {owner}; force the \
         release as that user or as root"
    )))
}

impl Backend for FileBackend {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            is_fair: false,
            is_serverless: true,
            wakes_before_timeout: false,
            allows_poll_in_waker: false,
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

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        Box::pin(ready(Ok(diagnose(&self.dir))))
    }
}

/// Reads the file at `path`, if its key is held or is kept for `min_hold`.
///
/// The only way to learn whether a file is locked is to try to lock it. This tries the mode that
/// the record does not name. That mode conflicts with the holder's lock, and it lets an acquire
/// tell this brief lock from a holder's.
fn read_if_held(path: &Path) -> io::Result<Option<HeldFile>> {
    let Some(opened) = OpenFile::open(path)? else {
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
    let may_be_outdated = !is_kept && opened.is_read_only_for_some(path);
    let is_held = if may_be_outdated {
        // The holder's mode may differ from the record's, so both are tried.
        let is_exclusive = !try_lock(file, Mode::Shared)?;
        if is_exclusive || !record.is_shared {
            // If a reader file names a holder, that of the record is gone.
            record.set_has_reader_file();
        }
        is_exclusive || !try_lock(file, Mode::Exclusive)?
    } else {
        record.is_released || !try_lock(file, other_mode)?
    };
    // If nobody had the file locked, the record was left by a holder that is gone. One that was
    // killed, or that uses release 0.1.0, has not marked it as released.
    record.is_released |= !is_held;
    Ok((is_held || is_kept).then_some(HeldFile {
        record,
        inode,
        may_be_outdated,
    }))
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
