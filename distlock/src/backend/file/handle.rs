//! Acquires and releases one key by locking its file.
//!
//! # Algorithm
//!
//! To acquire, a handle opens or creates the key's file and tries to lock it. It then checks that
//! the file is still at its path, because the previous holder may have removed it after this handle
//! opened it. If the file has gone, the handle starts again. Last, it writes its [`Record`], unless
//! the old record says that the key is still kept for `min_hold`. A reader first adds itself to
//! the [`Readers`].
//!
//! To release, the last holder removes the file while it still has it locked. If the key must stay
//! taken for `min_hold`, the holder writes the end of that time in the record and leaves the file.
//!
//! # Files of other users
//!
//! A file that is created here can be written by every user of the directory, but one of release
//! 0.1.0 may be read-only for this user. It can still be locked. The handle then removes it as a
//! release would, and starts again. A sticky directory forbids that, so there the handle holds the
//! key without a record, is listed in the [`Readers`], and refuses `min_hold`.
//!
//! A release that may not remove the file leaves it, as a killed holder would.
//!
//! # Invariants
//!
//! - A handle holds the key only while it has a lock on the file that is now at the key's path. A
//!   lock on a removed file means nothing.
//! - A release removes the file only while it has it locked exclusively, so it never removes the
//!   file of another holder. [`lock_directory`] keeps that true during a force release.
//! - A holder locks the file in the mode that its record names. Whoever locks the file for a moment
//!   without holding the key uses the other mode. That is a `status` or `list`, or the last shared
//!   holder as it removes the file. An acquire waits for such a lock to end, and is not `Busy`.
//!   The exception is a writer that readers have just refused. It takes a shared lock for a moment
//!   to learn their mode, and another writer that meets this lock takes it for a reader's.
//! - The previous rule does not apply to a file that may be held without a record. Any lock on such
//!   a file counts as a holder's.

use std::fs;
use std::future::ready;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;

use super::fence::next_fence;
use super::open_file::OpenFile;
use super::os_lock::{lock_directory, retry, store_error, try_lock};
use super::permissions::{DirectoryPermissions, refusal};
use super::readers::{ReaderEntry, Readers};
use super::record::Record;
use crate::backend::{AcquireResult, BackendFuture, LockHandle, Validity, digest};
use crate::types::options::{LockOptions, Mode};

/// The name of a key's file.
pub(super) fn lock_file_name(prefix: &str, key: &str) -> String {
    hex::encode(digest(prefix, key)) + ".lock"
}

/// Whether `path` has the name of some key's file. Other programs may use the directory too.
pub(super) fn is_lock_file(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str());
    name.and_then(|name| name.strip_suffix(".lock"))
        .is_some_and(|hash| hex::decode_to_slice(hash, &mut [0; 32]).is_ok())
}

pub(super) struct FileHandle {
    path: PathBuf,
    prefixed_key: String,
    options: LockOptions,
    readers: Arc<Readers>,
    /// A reader's entry, while it holds the key. It must be dropped before `locked_file`.
    reader_entry: Mutex<Option<ReaderEntry>>,
    /// The locked file, from the grant until the release. A renewal or `set_min_hold` keeps this
    /// mutex while it uses the file, so that a release cannot unlock the file under it.
    locked_file: Mutex<Option<OpenFile>>,
}

impl FileHandle {
    pub(super) fn new(
        path: PathBuf,
        prefixed_key: String,
        options: &LockOptions,
        readers: Arc<Readers>,
    ) -> Self {
        Self {
            path,
            prefixed_key,
            options: *options,
            readers,
            reader_entry: Mutex::new(None),
            locked_file: Mutex::new(None),
        }
    }

    fn holds_key(&self) -> io::Result<bool> {
        match &*self.locked_file.lock() {
            Some(locked) => locked.is_at(&self.path),
            None => Ok(false),
        }
    }

    /// Tries to lock the file in this handle's mode, and returns whether it did. It is pending if the
    /// lock that is in the way is not a holder's.
    fn try_lock_file(&self, opened: &OpenFile) -> io::Result<Poll<bool>> {
        let (file, mode) = (opened.as_file(), self.options.mode);
        if try_lock(file, mode)? {
            return Ok(Poll::Ready(true));
        }
        // Find the mode of the lock that is in the way. Only an exclusive lock refuses a shared
        // try, but either mode refuses an exclusive one. If we can get a shared lock, nobody has
        // or can get an exclusive one, so a second refusal must come from a shared lock.
        let other_is_shared = mode == Mode::Exclusive && try_lock(file, Mode::Shared)?;
        if other_is_shared && try_lock(file, mode)? {
            return Ok(Poll::Ready(true));
        }
        Ok(match Record::read(file) {
            Some(record)
                if record.is_shared != other_is_shared
                    && !record.is_kept()
                    && !opened.is_read_only_for_some(&self.path) =>
            {
                Poll::Pending
            }
            _ => Poll::Ready(false),
        })
    }

    /// Tries once to acquire the key. It is pending while a lock that is not a holder's is in the way.
    fn acquire_now(&self) -> io::Result<Poll<AcquireResult>> {
        let mut may_replace = true;
        let locked = loop {
            let mut opened = OpenFile::open_or_create(&self.path)?;
            match self.try_lock_file(&opened)? {
                Poll::Pending => return Ok(Poll::Pending),
                Poll::Ready(false) => return Ok(Poll::Ready(self.busy(&opened))),
                Poll::Ready(true) if opened.confirm_at(&self.path)? => {}
                // The file was removed after we opened it.
                Poll::Ready(true) => continue,
            }
            let record = Record::read(opened.as_file());
            if record.as_ref().is_some_and(Record::is_kept) {
                return Ok(Poll::Ready(self.busy(&opened)));
            }
            if opened.is_writable() || !may_replace || !self.should_replace(&opened, record)? {
                break opened;
            }
            let directory_lock = lock_directory(&self.path, Mode::Shared);
            if directory_lock.is_pending() || !opened.is_at(&self.path)? {
                return Ok(Poll::Pending);
            }
            if self.is_last(&opened)? {
                fs::remove_file(&self.path)?;
            } else if opened.is_read_only_for_some(&self.path) {
                // Readers who cannot replace the file may be holding it, so join them.
                may_replace = false;
            } else {
                return Ok(Poll::Pending);
            }
        };
        let mut record = self.new_record();
        record.keep_for(self.options.min_hold);
        let is_listed = record.is_shared || !locked.is_writable();
        let reader_entry = is_listed
            .then(|| self.readers.add(locked.inode()).ok())
            .flatten();
        if reader_entry.is_some() {
            record.set_has_reader_file();
        }
        if locked.is_writable() {
            record.write(locked.as_file())?;
        } else if !self.options.min_hold.is_zero() {
            return Err(self.min_hold_error(&locked));
        }
        *self.reader_entry.lock() = reader_entry;
        *self.locked_file.lock() = Some(locked);
        Ok(Poll::Ready(AcquireResult::Granted(Validity::Unlimited)))
    }

    fn busy(&self, opened: &OpenFile) -> AcquireResult {
        let listed = || self.readers.by_inode().ok()?.remove(&opened.inode())?.pop();
        let holder = opened
            .is_read_only_for_some(&self.path)
            .then(listed)
            .flatten();
        AcquireResult::Busy {
            holder: holder.or_else(|| Some(Record::read(opened.as_file())?.holder)),
            retry: None,
        }
    }

    /// Whether to remove a file that we have locked and cannot write, so that a new one is created.
    fn should_replace(&self, locked: &OpenFile, record: Option<Record>) -> io::Result<bool> {
        // Other readers may hold the key, and their record already names our mode.
        if self.options.mode == Mode::Shared && record.is_some_and(|record| record.is_shared) {
            return Ok(false);
        }
        Ok(DirectoryPermissions::of_parent(&self.path)?.may_remove(locked.metadata()))
    }

    /// Whether nobody else holds the key, so that its file may be removed. A shared lock does not
    /// outlast this call, and is an exclusive one if the answer is true.
    fn is_last(&self, locked: &OpenFile) -> io::Result<bool> {
        if self.options.mode != Mode::Shared {
            return Ok(true);
        }
        // An exclusive lock proves that we are the last. While the file is unlocked, someone else may
        // acquire the key and then remove the file or keep it for `min_hold`, so both are checked
        // afterwards.
        let file = locked.as_file();
        file.unlock()?;
        Ok(try_lock(file, Mode::Exclusive)?
            && locked.is_at(&self.path)?
            && !Record::read(file).is_some_and(|record| record.is_kept()))
    }

    fn min_hold_error(&self, locked: &OpenFile) -> io::Error {
        let cause = locked.read_only_error(&self.path);
        refusal(format!("min_hold must be written to it: {cause}"))
    }

    fn new_record(&self) -> Record {
        Record::new(&self.prefixed_key, self.options.mode)
    }

    /// Records that the key stays taken for at least `keep`, and returns whether it is still ours.
    fn write_min_hold(
        &self,
        locked: &OpenFile,
        keep: Duration,
        is_released: bool,
    ) -> io::Result<bool> {
        if !locked.is_writable() {
            return Err(self.min_hold_error(locked));
        }
        let file = locked.as_file();
        let mut record = Record::read(file).unwrap_or_else(|| self.new_record());
        record.keep_for(keep);
        record.is_released = is_released;
        record.write(file)?;
        locked.is_at(&self.path)
    }

    /// Returns whether the key was ours. On every path the file is unlocked as `locked` is dropped.
    fn release_now(&self, keep: Duration) -> io::Result<bool> {
        let Some(locked) = self.locked_file.lock().take() else {
            return Ok(false);
        };
        // This is dropped just before `locked`, so `status` lists a reader while it holds the key.
        let _reader_entry = self.reader_entry.lock().take();
        if !keep.is_zero() {
            return self.write_min_hold(&locked, keep, true);
        }
        let directory_lock = lock_directory(&self.path, Mode::Shared);
        if !locked.is_at(&self.path)? {
            return Ok(false);
        }
        if directory_lock.is_pending() {
            // A force release is running, so it is not safe to remove the file.
            return self.leave_file(&locked);
        }
        if !self.is_last(&locked)? {
            return Ok(true);
        }
        match fs::remove_file(&self.path) {
            // The file is another user's, and the directory is sticky.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                self.leave_file(&locked)
            }
            result => result.map(|()| true),
        }
    }

    /// Ends a release without removing the file, which stays until the key's next use. An exclusive
    /// holder erases the record, but a shared holder leaves it for the others.
    fn leave_file(&self, locked: &OpenFile) -> io::Result<bool> {
        if self.options.mode != Mode::Shared && locked.is_writable() {
            locked.as_file().set_len(0)?;
        }
        Ok(true)
    }

    fn ready_future<T: Send + 'static>(&self, result: io::Result<T>) -> BackendFuture<'static, T> {
        let result = result.map_err(|cause| store_error(&self.path, cause));
        Box::pin(ready(result))
    }
}

impl LockHandle for FileHandle {
    fn try_acquire(self: Arc<Self>, _enqueue: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { retry(&self.path, || self.acquire_now()).await })
    }

    /// A file lock does not expire, so this only checks that the file has not been removed.
    fn renew(&self, _expiry: Duration) -> BackendFuture<'_, bool> {
        self.ready_future(self.holds_key())
    }

    fn set_min_hold(&self, min_hold: Duration) -> BackendFuture<'_, bool> {
        self.ready_future(match &*self.locked_file.lock() {
            Some(locked) => self.write_min_hold(locked, min_hold, false),
            None => Ok(false),
        })
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(async move {
            // The number is taken first. If the key is still ours after that, every later holder
            // gets a higher one.
            let number = next_fence(&self.path).await?;
            Ok(self.ready_future(self.holds_key()).await?.then_some(number))
        })
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        self.ready_future(self.release_now(keep))
    }

    fn needs_release(&self) -> bool {
        self.locked_file.lock().is_some()
    }
}
