//! Opens the files of a lock directory, in which another user may have put anything.
//!
//! # Invariants
//!
//! - Opening never blocks, and yields only a regular file.
//! - A symbolic link is followed only in a directory to which no other user can write.
//! - A file with a second hard link counts as read-only, since it may be any file of the system.
//! - An existing file is opened without `O_CREAT`, which Linux's `fs.protected_regular` refuses for
//!   another user's file in a sticky directory.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fd::AsFd;
use rustix::fs::{CWD, Mode, OFlags, openat};

use super::create::create_file;
use super::permissions::{DirectoryPermissions, explain, refusal};

/// More than any file of this store contains. It bounds what a foreign file can cost to read.
const MAX_LENGTH: u64 = 64 << 20;

/// An open file, which is unlocked when this is dropped.
pub(super) struct OpenFile {
    file: File,
    /// As it was when the file was opened.
    metadata: Metadata,
    is_writable: bool,
    is_behind_link: bool,
}

impl OpenFile {
    pub(super) fn new(file: File, is_writable: bool) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            is_writable: is_writable && metadata.nlink() <= 1,
            is_behind_link: false,
            file,
            metadata,
        })
    }

    /// Opens the file for reading. It returns `None` if there is none.
    pub(super) fn open(path: &Path) -> io::Result<Option<Self>> {
        Self::open_with(path, OFlags::RDONLY).map_err(|error| explained(path, error))
    }

    /// Opens the file for writing too, if this user may. It returns `None` if there is none.
    pub(super) fn open_for_update(path: &Path) -> io::Result<Option<Self>> {
        match Self::open_with(path, OFlags::RDWR) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                DirectoryPermissions::of_parent(path)
                    .map_or(Ok(()), |directory| directory.check_writable())?;
                let read_only = Self::open(path)?;
                // The file may have been replaced by a writable one since the first try.
                match (Self::open_with(path, OFlags::RDWR), read_only) {
                    (Err(error), None) if path.is_symlink() => Err(refusal(format!(
                        "it is a symbolic link to a file that cannot be created: {error}; remove \
                         {path:?}"
                    ))),
                    (opened, read_only) => Ok(opened.unwrap_or(read_only)),
                }
            }
            result => result,
        }
    }

    /// Like [`open_for_update`](Self::open_for_update), but creates the file if it is missing.
    pub(super) fn open_or_create(path: &Path) -> io::Result<Self> {
        loop {
            if let Some(opened) = Self::open_for_update(path)? {
                return Ok(opened);
            }
            match create_file(path) {
                Ok(file) => return Self::new(file, true),
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(explain(path, error)),
            }
        }
    }

    /// Opens a regular file of an open directory for reading.
    pub(super) fn open_in(dir: &File, name: &Path) -> Option<Self> {
        let file = open_at(dir, name, OFlags::RDONLY | OFlags::NOFOLLOW).ok()?;
        let opened = Self::new(file, false).ok()?;
        opened.metadata.is_file().then_some(opened)
    }

    fn open_with(path: &Path, access: OFlags) -> io::Result<Option<Self>> {
        let is_writable = access == OFlags::RDWR;
        let opened = match open_at(CWD, path, access | OFlags::NOFOLLOW) {
            Ok(file) => Self::new(file, is_writable)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            // Systems differ in the error that they give for a link or a socket.
            Err(error) => match none_if_missing(fs::symlink_metadata(path))? {
                None if error.kind() == io::ErrorKind::PermissionDenied => return Ok(None),
                Some(found) if is_trusted_link(path, &found) => {
                    return Self::open_behind_link(path, is_writable);
                }
                Some(found) if !found.is_file() => return Err(not_regular(path, &found)),
                _ => return Err(error),
            },
        };
        opened.if_regular(path).map(Some)
    }

    fn open_behind_link(path: &Path, is_writable: bool) -> io::Result<Option<Self>> {
        let file = match is_writable {
            true => Some(open_at(CWD, path, OFlags::RDWR | OFlags::CREATE)?),
            false => none_if_missing(open_at(CWD, path, OFlags::RDONLY))?,
        };
        let Some(file) = file else {
            return Ok(None);
        };
        let mut opened = Self::new(file, is_writable)?;
        opened.is_behind_link = true;
        opened.if_regular(path).map(Some)
    }

    fn if_regular(self, path: &Path) -> io::Result<Self> {
        match self.metadata.is_file() {
            true => Ok(self),
            false => Err(not_regular(path, &self.metadata)),
        }
    }

    pub(super) fn as_file(&self) -> &File {
        &self.file
    }

    pub(super) fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub(super) fn inode(&self) -> u64 {
        self.metadata.ino()
    }

    /// Whether the file may be written, once [`confirm_at`](Self::confirm_at) has returned true.
    pub(super) fn is_writable(&self) -> bool {
        self.is_writable
    }

    /// Whether `path` still names this file, which may have been removed or replaced.
    pub(super) fn is_at(&self, path: &Path) -> io::Result<bool> {
        Ok(self.metadata_at(path)?.is_some())
    }

    /// Like [`is_at`](Self::is_at), and counts the file's links again. A hard link that was removed
    /// just after the file was opened has escaped the first count.
    pub(super) fn confirm_at(&mut self, path: &Path) -> io::Result<bool> {
        let current = self.metadata_at(path)?;
        self.is_writable &= current.as_ref().is_some_and(|it| it.nlink() <= 1);
        Ok(current.is_some())
    }

    fn metadata_at(&self, path: &Path) -> io::Result<Option<Metadata>> {
        let current = none_if_missing(match self.is_behind_link {
            true => fs::metadata(path),
            false => fs::symlink_metadata(path),
        })?;
        let identity = |file: &Metadata| (file.dev(), file.ino());
        Ok(current.filter(|current| identity(current) == identity(&self.metadata)))
    }

    /// Whether some user of the directory can lock this file, but can neither write nor replace it.
    pub(super) fn is_read_only_for_some(&self, path: &Path) -> bool {
        DirectoryPermissions::of_parent(path).is_ok_and(|directory| {
            directory.is_sticky()
                && (self.metadata.nlink() > 1 || !directory.is_shared(&self.metadata))
        })
    }

    /// The error for a file that must be written, and that this user can neither write nor replace.
    pub(super) fn read_only_error(&self, path: &Path) -> io::Error {
        match self.metadata.nlink() {
            0 | 1 => explain(path, io::ErrorKind::PermissionDenied.into()),
            _ => refusal(format!(
                "it has a second hard link, so it is not written; have its owner remove {path:?} \
                 while no lock is held"
            )),
        }
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        // Closing is not enough. A child process that is being spawned may have a copy of the
        // descriptor, and that copy would keep the lock.
        let _ = self.file.unlock();
    }
}

/// Reads from the file's current position to its end.
pub(super) fn read_text(file: &File) -> io::Result<String> {
    let mut text = String::with_capacity(256);
    file.take(MAX_LENGTH).read_to_string(&mut text)?;
    Ok(text)
}

/// Turns the error for a file that does not exist into `None`.
pub(super) fn none_if_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Whether `found`, the entry at `path`, is a symbolic link that no other user can have made.
pub(super) fn is_trusted_link(path: &Path, found: &Metadata) -> bool {
    found.is_symlink() && DirectoryPermissions::of_parent(path).is_ok_and(|it| it.is_private())
}

/// With `O_NONBLOCK`, opening a FIFO does not wait for its other end.
fn open_at(dir: impl AsFd, path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok(openat(dir, path, flags, Mode::from_raw_mode(0o666))?.into())
}

/// Explains an error of the system, and keeps one that already has its explanation.
fn explained(path: &Path, error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(_) => explain(path, error),
        None => error,
    }
}

/// Such an entry is not removed, because release 0.1.0 follows a link and may hold a lock on it.
fn not_regular(path: &Path, found: &Metadata) -> io::Error {
    let kind = match found.is_symlink() {
        true => "a symbolic link in a directory to which other users can write",
        false => "not a regular file",
    };
    refusal(format!("it is {kind}; remove {path:?}"))
}
