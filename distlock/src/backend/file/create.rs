//! Creates files so that every user of the lock directory can use them.
//!
//! # Invariants
//!
//! - A file gets its permissions under a temporary name, and is then renamed. So nobody finds it
//!   with the mode that the umask gave it, even if its creator is killed between the two steps.
//! - The permissions are read from an open directory, and the file is created through the same
//!   descriptor. So a user who replaces the directory by a link cannot have a file created in one
//!   directory with the permissions of another.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use rustix::fs::{self as unix, AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;

use super::permissions::{DirectoryPermissions, parent};

/// With `O_PATH`, a user who may not list the directory can open it too.
#[cfg(target_os = "linux")]
const SEARCH: OFlags = OFlags::PATH;
#[cfg(not(target_os = "linux"))]
const SEARCH: OFlags = OFlags::RDONLY;

/// Creates an empty file, and fails with `AlreadyExists` if the name is taken.
pub(super) fn create_file(path: &Path) -> io::Result<File> {
    let create_as_it_is = || Ok(create_at(unix::CWD, path)?);
    if DirectoryPermissions::of_parent(path)?.is_private() {
        return create_as_it_is();
    }
    let Ok(directory) = LockDirectory::open(parent(path)) else {
        return create_as_it_is();
    };
    let (name, temporary) = (file_name(path), temporary_name());
    let file = directory.create_file_in(&directory.file, Path::new(&temporary))?;
    let Err(error) = rename_unless_taken(&directory.file, &temporary, name) else {
        return Ok(file);
    };
    let _ = unix::unlinkat(&directory.file, &temporary, AtFlags::empty());
    match error {
        Errno::EXIST => Err(error.into()),
        // The system cannot rename without replacing, so the mode is set under the final name.
        _ => directory.create_file_in(&directory.file, name),
    }
}

/// Puts a new file with this text in the place of the one at `path`, in one step.
pub(super) fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    let (directory, temporary) = (LockDirectory::open(parent(path))?, temporary_name());
    let dir = &directory.file;
    let mut file = directory.create_file_in(dir, Path::new(&temporary))?;
    file.write_all(text.as_bytes())
        .and_then(|()| Ok(unix::renameat(dir, &temporary, dir, file_name(path))?))
        .inspect_err(|_| _ = unix::unlinkat(dir, &temporary, AtFlags::empty()))
}

/// Opens a directory so that it can be listed. It does not follow a symbolic link.
pub(super) fn open_subdirectory(dir: impl rustix::fd::AsFd, path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(unix::openat(dir, path, flags, Mode::empty())?.into())
}

/// An open lock directory, whose permissions are given to what is created through it.
pub(super) struct LockDirectory<'a> {
    file: File,
    permissions: DirectoryPermissions<'a>,
}

impl<'a> LockDirectory<'a> {
    pub(super) fn open(path: &'a Path) -> io::Result<Self> {
        let flags = SEARCH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let file = File::from(unix::open(path, flags, Mode::empty())?);
        let permissions = DirectoryPermissions::new(path, file.metadata()?);
        Ok(Self { file, permissions })
    }

    /// Creates a file under its final name in `dir`, which is this directory or one inside it.
    pub(super) fn create_file_in(&self, dir: &File, name: &Path) -> io::Result<File> {
        let file = create_at(dir, name)?;
        self.permissions.share(&file, &file.metadata()?);
        Ok(file)
    }

    /// Opens a subdirectory, and creates it if it is missing.
    pub(super) fn subdirectory(&self, name: &Path) -> io::Result<File> {
        match open_subdirectory(&self.file, name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => return result,
        }
        // If this fails and nobody else has created the directory, the last step fails too.
        let temporary = temporary_name();
        if self.create_subdirectory(&temporary, name).is_err() {
            let _ = unix::unlinkat(&self.file, &temporary, AtFlags::REMOVEDIR);
        }
        open_subdirectory(&self.file, name)
    }

    fn create_subdirectory(&self, temporary: &str, name: &Path) -> io::Result<()> {
        unix::mkdirat(&self.file, temporary, Mode::from_raw_mode(0o777))?;
        let created = open_subdirectory(&self.file, Path::new(temporary))?;
        // Another user may have given the temporary name to a directory that is in use. A new one
        // has only the entries `.` and `..`.
        if Dir::read_from(&created)?.nth(2).is_some() {
            return Err(io::ErrorKind::DirectoryNotEmpty.into());
        }
        self.permissions.share(&created, &created.metadata()?);
        match rename_unless_taken(&self.file, temporary, name) {
            Err(error) if error != Errno::EXIST => {
                // This can replace only a directory that is empty.
                Ok(unix::renameat(&self.file, temporary, &self.file, name)?)
            }
            result => Ok(result?),
        }
    }
}

/// With `O_EXCL`, the system follows no symbolic link and opens no existing file.
fn create_at(dir: impl rustix::fd::AsFd, path: &Path) -> rustix::io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    unix::openat(dir, path, flags, Mode::from_raw_mode(0o666)).map(File::from)
}

#[cfg(any(target_os = "linux", target_vendor = "apple"))]
fn rename_unless_taken(dir: &File, from: &str, to: &Path) -> rustix::io::Result<()> {
    unix::renameat_with(dir, from, dir, to, unix::RenameFlags::NOREPLACE)
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
fn rename_unless_taken(_dir: &File, _from: &str, _to: &Path) -> rustix::io::Result<()> {
    Err(Errno::NOSYS)
}

fn temporary_name() -> String {
    format!(".distlock-{}", uuid::Uuid::new_v4().simple())
}

fn file_name(path: &Path) -> &Path {
    Path::new(path.file_name().unwrap_or_default())
}
