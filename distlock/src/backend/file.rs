//! `file://`: the processes of one host, on the system's file locks.
//!
//! A key is a file, named by the SHA-256 of the prefix and the key, so that no text reaches a
//! path. The last holder removes the file while it still has it locked. A contender may have
//! opened it just before, so a lock counts only if the file is still at its path afterwards.

use std::fs::{self, File, TryLockError};
use std::future::ready;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use same_file::Handle;

use super::{Answer, Backend, Profile, Reply, Ticket, Validity, digest};
use crate::address::Address;
use crate::clock::{Clock, wall_clock};
use crate::error::{Error, Result};
use crate::status::{Holder, Status};
use crate::terms::{Mode, Terms};

pub(super) fn open(address: &Address, prefix: String) -> Result<Box<dyn Backend>> {
    address.finish()?;
    let dir = address.local_path()?;
    fs::create_dir_all(&dir).map_err(|cause| {
        Error::config(format!("cannot create the lock directory {dir:?}")).because(cause)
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
    fn profile(&self) -> Profile {
        Profile {
            queues: false,
            in_process: true,
            nudges: false,
            clock: Clock::Monotonic,
        }
    }

    fn probe(&self) -> Reply<'_, ()> {
        Box::pin(ready(Ok(())))
    }

    fn supports(&self, terms: &Terms) -> Result<()> {
        match terms.mode {
            Mode::Permits(_) => Err(Error::unsupported("permits", "file://")),
            Mode::Shared if !terms.min_hold.is_zero() => {
                Err(Error::unsupported("min_hold on a shared lock", "file://"))
            }
            _ => Ok(()),
        }
    }

    fn ticket(&self, key: &Arc<str>, terms: &Terms) -> Arc<dyn Ticket> {
        Arc::new(FileTicket {
            path: self.path(key),
            name: format!("{}{key}", self.prefix),
            terms: *terms,
            held: Mutex::new(None),
        })
    }

    fn status<'a>(&'a self, key: &'a str) -> Reply<'a, Option<Status>> {
        let path = self.path(key);
        let record = held_record(&path).map_err(|cause| failed(&path, cause));
        Box::pin(ready(record.map(|r| r.map(|r| r.status(key)))))
    }

    fn list<'a>(&'a self, start: &'a str) -> Reply<'a, Vec<Status>> {
        let held = self.held(start).map_err(|cause| failed(&self.dir, cause));
        Box::pin(ready(held))
    }

    /// The holder finds its file gone at its next renewal.
    fn evict<'a>(&'a self, key: &'a str) -> Reply<'a, Option<Status>> {
        Box::pin(async move {
            let path = self.path(key);
            let _alone = lock_directory(&path, File::lock);
            let status = self.status(key).await?;
            match status.as_ref().map(|_| fs::remove_file(&path)) {
                Some(Err(cause)) if cause.kind() != io::ErrorKind::NotFound => {
                    Err(failed(&path, cause))
                }
                _ => Ok(status),
            }
        })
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
    .because(cause)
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
    // A record with no lock on it was left by a killed holder.
    let is_held = record.kept_for().is_some() || !try_lock(&file, Mode::Exclusive)?;
    Ok(is_held.then_some(record))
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
/// then hit the successor's. `None` where directories cannot be locked.
fn lock_directory(of: &Path, lock: fn(&File) -> io::Result<()>) -> Option<Locked> {
    let directory = Handle::from_path(of.parent()?).ok()?;
    lock(directory.as_file()).ok().map(|()| Locked(directory))
}

struct FileTicket {
    path: PathBuf,
    name: String,
    terms: Terms,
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

    fn take(&self) -> io::Result<Answer> {
        let busy = |record: Option<Record>| Answer::Busy {
            holder: record.map(|record| record.holder),
            retry: None,
        };
        let mut retries = 0..200;
        let locked = loop {
            let handle = Handle::from_file(open_or_create(&self.path)?)?;
            if !try_lock(handle.as_file(), self.terms.mode)? {
                let record = Record::read(handle.as_file());
                // A reader shuts out readers only for the moment that it removes the file.
                let is_tidying =
                    self.terms.mode == Mode::Shared && record.as_ref().is_some_and(|r| r.shared);
                if !is_tidying || retries.next().is_none() {
                    return Ok(busy(record));
                }
                std::thread::sleep(Duration::from_micros(50));
                continue;
            }
            let locked = Locked(handle);
            if self.is_in_place(&locked)? {
                break locked;
            }
        };
        let file = locked.0.as_file();
        if let Some(record) = Record::read(file).filter(|record| record.kept_for().is_some()) {
            return Ok(busy(Some(record)));
        }
        let record = Record {
            shared: self.terms.mode == Mode::Shared,
            since: wall_clock(),
            keep_until: keep_until(self.terms.min_hold),
            holder: Holder::this_process().clone(),
            name: self.name.clone(),
        };
        record.write(file)?;
        *self.held.lock() = Some(locked);
        Ok(Answer::Granted(Validity::Unlimited))
    }

    fn free(&self, keep: Duration) -> io::Result<bool> {
        let Some(locked) = self.held.lock().take() else {
            return Ok(false);
        };
        let _no_eviction = lock_directory(&self.path, File::lock_shared);
        if !self.is_in_place(&locked)? {
            return Ok(false);
        }
        let file = locked.0.as_file();
        if let Some(mut record) = Record::read(file).filter(|_| !keep.is_zero()) {
            record.keep_until = keep_until(keep);
            return record.write(file).map(|()| true);
        }
        if self.terms.mode == Mode::Shared {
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

    fn reply<T: Send + 'static>(&self, result: io::Result<T>) -> Reply<'static, T> {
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
fn next_fence(path: &Path) -> io::Result<u64> {
    let counter = Locked(Handle::from_file(open_or_create(path)?)?);
    let mut file = counter.0.as_file();
    file.lock()?;
    let last = io::read_to_string(file)?.parse::<u64>().unwrap_or(0);
    let next = last.saturating_add(1).max(wall_clock().as_micros() as u64);
    file.rewind()?;
    file.write_all(next.to_string().as_bytes())?;
    Ok(next)
}

impl Ticket for FileTicket {
    fn ask(self: Arc<Self>, _join: bool) -> Reply<'static, Answer> {
        self.reply(self.take())
    }

    fn renew(&self, _expiry: Duration) -> Reply<'_, bool> {
        self.reply(self.holds())
    }

    fn fence(&self) -> Reply<'_, Option<u64>> {
        Box::pin(async move {
            let counter = self.path.with_file_name("fence");
            let counted = tokio::task::spawn_blocking(move || next_fence(&counter)).await;
            let number = counted.unwrap_or_else(|cause| Err(io::Error::other(cause)));
            self.reply(number.and_then(|n| Ok(self.holds()?.then_some(n))))
                .await
        })
    }

    fn release(&self, keep: Duration) -> Reply<'_, bool> {
        self.reply(self.free(keep))
    }

    fn left_nothing(&self) -> bool {
        self.held.lock().is_none()
    }
}
