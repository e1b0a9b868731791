//! `file://`: the processes of one host, on the system's file locks.
//!
//! A key is a file, named by the SHA-256 of the prefix and the key, so that no text reaches a
//! path. The last holder removes the file while it still has it locked. A contender may have
//! opened it just before, so a lock counts only if the file is still at its path afterwards.
//!
//! No call waits for a file lock, since its holder may be frozen. The only way to learn whether a
//! file is locked is to lock it, so `status` does that for a moment, in the mode that the file's
//! record does not name. A lock that disagrees with the record is therefore not a holder's.

use std::fs::{self, File, TryLockError};
use std::future::ready;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use same_file::Handle;

use super::url::StoreUrl;
use super::{AcquireResult, Backend, BackendFuture, Capabilities, LockHandle, Validity, digest};
use crate::runtime::backoff::backoff;
use crate::runtime::clock::{Clock, wall_clock};
use crate::runtime::timeout;
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};
use crate::types::status::{Holder, Status};

/// The longest pause between tries at a lock that others hold only for a moment.
const LONGEST_PAUSE: Duration = Duration::from_millis(4);

pub(super) fn open(store_url: &StoreUrl, prefix: String) -> Result<Box<dyn Backend>> {
    store_url.finish()?;
    let dir = store_url.local_path()?;
    fs::create_dir_all(&dir).map_err(|cause| {
        Error::config(format!("cannot create the lock directory {dir:?}")).with_source(cause)
    })?;
    Ok(Box::new(Directory { dir, prefix }))
}

struct Directory {
    dir: PathBuf,
    prefix: String,
}

impl Directory {
    fn path(&self, key: &str) -> PathBuf {
        let name = hex::encode(digest(&self.prefix, key));
        self.dir.join(name + ".lock")
    }

    fn held(&self, start: &str) -> io::Result<Vec<Status>> {
        let mut held = Vec::new();
        for entry in self.dir.read_dir()? {
            let path = entry?.path();
            if path.extension().is_some_and(|ending| ending == "lock")
                && let Some(record) = held_record(&path)?
                && let Some(key) = record.name.clone().strip_prefix(&self.prefix)
                && key.starts_with(start)
            {
                held.push(record.status(key));
            }
        }
        Ok(held)
    }
}

impl Backend for Directory {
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
        Arc::new(FileTicket {
            path: self.path(key),
            name: format!("{}{key}", self.prefix),
            options: *options,
            held: Mutex::new(None),
        })
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        let path = self.path(key);
        let record = held_record(&path).map_err(|cause| failed(&path, cause));
        Box::pin(ready(record.map(|r| r.map(|r| r.status(key)))))
    }

    fn list<'a>(&'a self, start: &'a str) -> BackendFuture<'a, Vec<Status>> {
        let held = self.held(start).map_err(|cause| failed(&self.dir, cause));
        Box::pin(ready(held))
    }

    /// The holder finds its file gone at its next renewal.
    fn force_release<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let path = self.path(key);
            let evicted = retry(&path, || {
                let Poll::Ready(_alone) = lock_directory(&path, Mode::Exclusive) else {
                    return Ok(Poll::Pending);
                };
                let record = held_record(&path)?;
                match record.as_ref().map(|_| fs::remove_file(&path)) {
                    Some(Err(cause)) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
                    _ => Ok(Poll::Ready(record)),
                }
            });
            Ok(evicted.await?.map(|record| record.status(key)))
        })
    }
}

/// Repeats `attempt`, with pauses that block no thread, until it is ready. The caller sets the limit.
async fn retry<T>(path: &Path, attempt: impl Fn() -> io::Result<Poll<T>>) -> Result<T> {
    let mut pauses = None;
    loop {
        if let Poll::Ready(outcome) = attempt().map_err(|cause| failed(path, cause))? {
            return Ok(outcome);
        }
        let pause = pauses.get_or_insert_with(|| backoff(LONGEST_PAUSE)).next();
        timeout::sleep(pause.unwrap_or(LONGEST_PAUSE)).await;
    }
}

fn failed(path: &Path, cause: io::Error) -> Error {
    let message = format!("cannot use the lock file {path:?}");
    match cause.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            Error::config(message)
        }
        _ => Error::unavailable(message),
    }
    .with_source(cause)
}

/// A lock file's text: `dl1 <x or s> <since> <keep until> <pid> <host>`, a newline, and the prefixed key.
/// Times are microseconds since 1970.
struct Record {
    shared: bool,
    since: Duration,
    keep_until: Duration,
    holder: Holder,
    name: String,
}

impl Record {
    fn read(mut file: &File) -> Option<Self> {
        let mut text = String::new();
        file.rewind().and(file.read_to_string(&mut text)).ok()?;
        let (head, name) = text.strip_prefix("dl1 ")?.split_once('\n')?;
        let mut fields = head.splitn(5, ' ');
        let shared = fields.next()? == "s";
        let mut time = || fields.next()?.parse().ok().map(Duration::from_micros);
        Some(Self {
            shared,
            since: time()?,
            keep_until: time()?,
            holder: Holder {
                pid: fields.next()?.parse().ok()?,
                host: fields.next()?.to_owned(),
            },
            name: name.to_owned(),
        })
    }

    fn write(&self, mut file: &File) -> io::Result<()> {
        let (since, keep_until) = (self.since.as_micros(), self.keep_until.as_micros());
        let Holder { host, pid } = &self.holder;
        let mode = if self.shared { "s" } else { "x" };
        let text = format!(
            "dl1 {mode} {since} {keep_until} {pid} {host}\n{}",
            self.name
        );
        file.rewind()?;
        file.write_all(text.as_bytes())?;
        file.set_len(text.len() as u64)
    }

    fn kept_for(&self) -> Option<Duration> {
        self.keep_until.checked_sub(wall_clock())
    }

    fn status(self, key: &str) -> Status {
        Status {
            key: key.to_owned(),
            held_for: wall_clock().checked_sub(self.since),
            time_left: self.kept_for(),
            holder: Some(self.holder),
            waiters: 0,
        }
    }
}

fn held_record(path: &Path) -> io::Result<Option<Record>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    let Some(record) = Record::read(&file) else {
        return Ok(None);
    };
    let other_mode = match record.shared {
        true => Mode::Exclusive,
        false => Mode::Shared,
    };
    if record.kept_for().is_some() || !try_lock(&file, other_mode)? {
        return Ok(Some(record));
    }
    // A record with no lock on it was left by a holder that is gone.
    file.unlock().map(|()| None)
}

fn try_lock(file: &File, mode: Mode) -> io::Result<bool> {
    let attempt = match mode {
        Mode::Shared => file.try_lock_shared(),
        _ => file.try_lock(),
    };
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn open_or_create(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).open(path)
}

/// Unlocks by hand, because a child process that is being spawned may share the descriptor.
struct Locked(Handle);

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.as_file().unlock();
    }
}

/// Keeps an eviction from falling between a release's look at its file and its removal, which would
/// then hit the successor's. Pending while the other is under way, and `None` where directories
/// cannot be locked.
fn lock_directory(of: &Path, mode: Mode) -> Poll<Option<Locked>> {
    let Some(directory) = of.parent().and_then(|it| Handle::from_path(it).ok()) else {
        return Poll::Ready(None);
    };
    match try_lock(directory.as_file(), mode) {
        Ok(true) => Poll::Ready(Some(Locked(directory))),
        Ok(false) => Poll::Pending,
        Err(_) => Poll::Ready(None),
    }
}

struct FileTicket {
    path: PathBuf,
    name: String,
    options: LockOptions,
    held: Mutex<Option<Locked>>,
}

impl FileTicket {
    fn is_in_place(&self, locked: &Locked) -> io::Result<bool> {
        match Handle::from_path(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            current => Ok(current? == locked.0),
        }
    }

    fn holds(&self) -> io::Result<bool> {
        let held = self.held.lock();
        held.as_ref().map_or(Ok(false), |l| self.is_in_place(l))
    }

    /// Pending while the file is locked by one that does not hold the key: a `status`, or the last
    /// reader as it removes the file.
    fn try_lock(&self, file: &File) -> io::Result<Poll<bool>> {
        let mode = self.options.mode;
        if try_lock(file, mode)? {
            return Ok(Poll::Ready(true));
        }
        // A shared lock shows which mode is in the way, and keeps it so until the second try.
        let is_shared = mode == Mode::Exclusive && try_lock(file, Mode::Shared)?;
        if is_shared && try_lock(file, mode)? {
            return Ok(Poll::Ready(true));
        }
        Ok(match Record::read(file) {
            Some(record) if record.shared != is_shared && record.kept_for().is_none() => {
                Poll::Pending
            }
            _ => Poll::Ready(false),
        })
    }

    fn take(&self) -> io::Result<Poll<AcquireResult>> {
        let busy = |record: Option<Record>| {
            Ok(Poll::Ready(AcquireResult::Busy {
                holder: record.map(|record| record.holder),
                retry: None,
            }))
        };
        let locked = loop {
            let locked = Locked(Handle::from_file(open_or_create(&self.path)?)?);
            match self.try_lock(locked.0.as_file())? {
                Poll::Pending => return Ok(Poll::Pending),
                Poll::Ready(false) => return busy(Record::read(locked.0.as_file())),
                Poll::Ready(true) if self.is_in_place(&locked)? => break locked,
                Poll::Ready(true) => {}
            }
        };
        let file = locked.0.as_file();
        if let Some(record) = Record::read(file).filter(|record| record.kept_for().is_some()) {
            return busy(Some(record));
        }
        self.new_record(self.options.min_hold).write(file)?;
        *self.held.lock() = Some(locked);
        Ok(Poll::Ready(AcquireResult::Granted(Validity::Unlimited)))
    }

    fn new_record(&self, keep: Duration) -> Record {
        Record {
            shared: self.options.mode == Mode::Shared,
            since: wall_clock(),
            keep_until: keep_until(keep),
            holder: Holder::this_process().clone(),
            name: self.name.clone(),
        }
    }

    /// Records that the key stays taken for at least `keep`. False if the file is no longer ours.
    fn keep(&self, locked: &Locked, keep: Duration) -> io::Result<bool> {
        let file = locked.0.as_file();
        let mut record = Record::read(file).unwrap_or_else(|| self.new_record(keep));
        record.keep_until = record.keep_until.max(keep_until(keep));
        record.write(file)?;
        self.is_in_place(locked)
    }

    fn free(&self, keep: Duration) -> io::Result<bool> {
        let Some(locked) = self.held.lock().take() else {
            return Ok(false);
        };
        if !keep.is_zero() {
            return self.keep(&locked, keep);
        }
        let no_eviction = lock_directory(&self.path, Mode::Shared);
        if !self.is_in_place(&locked)? {
            return Ok(false);
        }
        let file = locked.0.as_file();
        if no_eviction.is_pending() {
            // The file stays until the key's next use. With no lock and no record, it is free.
            return match self.options.mode {
                Mode::Shared => Ok(true),
                _ => file.set_len(0).map(|()| true),
            };
        }
        if self.options.mode == Mode::Shared {
            // Only the last reader may remove the file, and only one that nobody has kept since.
            file.unlock()?;
            if !try_lock(file, Mode::Exclusive)?
                || !self.is_in_place(&locked)?
                || Record::read(file).is_some_and(|record| record.kept_for().is_some())
            {
                return Ok(true);
            }
        }
        fs::remove_file(&self.path).map(|()| true)
    }

    fn reply<T: Send + 'static>(&self, result: io::Result<T>) -> BackendFuture<'static, T> {
        Box::pin(ready(result.map_err(|cause| failed(&self.path, cause))))
    }
}

fn keep_until(keep: Duration) -> Duration {
    match keep.is_zero() {
        true => Duration::ZERO,
        false => wall_clock() + keep,
    }
}

/// One counter serves the whole directory. The clock is its floor, in case the file is lost.
fn next_fence(path: &Path) -> io::Result<Poll<u64>> {
    let counter = Locked(Handle::from_file(open_or_create(path)?)?);
    let mut file = counter.0.as_file();
    if !try_lock(file, Mode::Exclusive)? {
        return Ok(Poll::Pending);
    }
    let last = io::read_to_string(file)?.parse::<u64>().unwrap_or(0);
    let next = last.saturating_add(1).max(wall_clock().as_micros() as u64);
    file.rewind()?;
    file.write_all(next.to_string().as_bytes())?;
    Ok(Poll::Ready(next))
}

impl LockHandle for FileTicket {
    fn try_acquire(self: Arc<Self>, _join: bool) -> BackendFuture<'static, AcquireResult> {
        Box::pin(async move { retry(&self.path, || self.take()).await })
    }

    fn renew(&self, _expiry: Duration) -> BackendFuture<'_, bool> {
        self.reply(self.holds())
    }

    fn set_min_hold(&self, min_hold: Duration) -> BackendFuture<'_, bool> {
        let held = self.held.lock();
        self.reply((held.as_ref()).map_or(Ok(false), |locked| self.keep(locked, min_hold)))
    }

    fn fence(&self) -> BackendFuture<'_, Option<u64>> {
        Box::pin(async move {
            let counter = self.path.with_file_name("fence");
            let number = retry(&counter, || next_fence(&counter)).await?;
            Ok(self.reply(self.holds()).await?.then_some(number))
        })
    }

    fn release(self: Arc<Self>, keep: Duration) -> BackendFuture<'static, bool> {
        self.reply(self.free(keep))
    }

    fn needs_release(&self) -> bool {
        self.held.lock().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// A ticket that is dropped without a release leaves what a killed process does.
    #[tokio::test]
    async fn a_min_hold_that_begins_after_the_grant_outlasts_the_process_and_is_never_shortened() {
        let dir = std::env::temp_dir().join(format!("distlock-{}", uuid::Uuid::new_v4()));
        fs::create_dir(&dir).unwrap();
        let prefix = String::new();
        let store = Directory { dir, prefix };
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
