//! The reader files, from which `status` learns every reader of a shared lock.
//!
//! A lock file names only the reader that came last, and a file lock does not tell who has it. So a
//! `Locker` that has readers also keeps one file in the directory `readers`:
//!
//! ```text
//! dl1 <pid> <host>
//! <inode number of a lock file, or 0>
//! ...
//! ```
//!
//! Each reader has one line of fixed length, which is set to zero at its release and is then used
//! again. A reader so costs two small writes. A file for each would make a shared lock take three
//! times as long.
//!
//! A holder that cannot write its record in the lock file has a line too, in either mode.
//!
//! # Invariants
//!
//! - The `Locker` locks its file before it writes the first line, and keeps it locked. So a file
//!   that has that line and is not locked was left by a process that has ended.
//! - A line is set only while its reader has the lock file open, so no other file has that inode
//!   number. After a force release, the key's next file therefore has none of the old readers.
//! - No grant depends on these files, so a failure to write one only makes `status` less complete.
//! - The files are reached only through the open directory, which is never a symbolic link. So no
//!   other user can have one created or removed elsewhere.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, Dir, unlinkat};

use super::create::{LockDirectory, open_subdirectory};
use super::open_file::{OpenFile, read_text};
use super::os_lock::try_lock;
use super::permissions::parent;
use crate::runtime::clock::Clock;
use crate::runtime::thread;
use crate::runtime::timer::{Timer, TimerCallback};
use crate::types::options::Mode;
use crate::types::status::Holder;

/// The name of the subdirectory.
pub(super) const READERS: &str = "readers";

/// How long a reader file stays after its last reader, so that the next need not create it again.
const KEEP_UNUSED: Duration = Duration::from_secs(1);

/// The reader file of one `Locker`, and its view of those of all the others.
pub(super) struct Readers {
    dir: PathBuf,
    own_file: Mutex<Option<ReaderFile>>,
}

/// The file is removed when this is dropped.
struct ReaderFile {
    dir: PathBuf,
    name: PathBuf,
    file: OpenFile,
    readers: usize,
    /// The offsets of the lines that are zero.
    free_lines: Vec<u64>,
    has_timer: bool,
}

/// One reader's line, which is set to zero when this is dropped.
pub(super) struct ReaderEntry {
    readers: Arc<Readers>,
    offset: u64,
}

impl Readers {
    pub(super) fn new(lock_dir: &Path) -> Arc<Self> {
        Arc::new(Self {
            dir: lock_dir.join(READERS),
            own_file: Mutex::new(None),
        })
    }

    /// Records that this process has one more reader of the lock file with this inode number.
    pub(super) fn add(self: &Arc<Self>, inode: u64) -> io::Result<ReaderEntry> {
        let mut own_file = self.own_file.lock();
        let own = match &mut *own_file {
            Some(own) => own,
            None => own_file.insert(self.create_file()?),
        };
        let offset = own.free_lines.pop();
        let offset = own.write_line(offset.map_or(SeekFrom::End(0), SeekFrom::Start), inode)?;
        own.readers += 1;
        let readers = self.clone();
        Ok(ReaderEntry { readers, offset })
    }

    /// Creates this `Locker`'s file, and removes those of processes that have ended.
    fn create_file(&self) -> io::Result<ReaderFile> {
        let lock_directory = LockDirectory::open(parent(&self.dir))?;
        let dir = lock_directory.subdirectory(Path::new(READERS))?;
        for found in read_files(&dir)?.filter(|found| !found.is_locked) {
            let _ = unlinkat(&dir, found.name, AtFlags::empty());
        }
        let name = PathBuf::from(uuid::Uuid::new_v4().simple().to_string());
        let own = ReaderFile {
            file: OpenFile::new(lock_directory.create_file_in(&dir, &name)?, true)?,
            dir: self.dir.clone(),
            name,
            readers: 0,
            free_lines: Vec::new(),
            has_timer: false,
        };
        let mut file = own.file.as_file();
        file.try_lock()?;
        let Holder { host, pid } = Holder::this_process();
        file.write_all(format!("dl1 {pid} {host}\n").as_bytes())?;
        Ok(own)
    }

    /// The readers of all processes, by the inode number of their lock file.
    pub(super) fn by_inode(&self) -> io::Result<HashMap<u64, Vec<Holder>>> {
        let mut readers = HashMap::<_, Vec<_>>::new();
        let dir = open_subdirectory(CWD, &self.dir)?;
        for found in read_files(&dir)?.filter(|found| found.is_locked) {
            for inode in found.inodes {
                readers.entry(inode).or_default().push(found.holder.clone());
            }
        }
        Ok(readers)
    }
}

fn read_files(dir: &File) -> io::Result<impl Iterator<Item = FoundFile>> {
    let entries = Dir::read_from(dir)?.map_while(Result::ok);
    Ok(entries.filter_map(|entry| {
        FoundFile::read(dir, OsStr::from_bytes(entry.file_name().to_bytes()).into())
    }))
}

impl TimerCallback for Readers {
    fn fire(self: Arc<Self>) {
        self.own_file.lock().take_if(|own| {
            own.has_timer = false;
            own.readers == 0
        });
    }
}

impl ReaderFile {
    /// Returns the offset of the line.
    fn write_line(&self, position: SeekFrom, inode: u64) -> io::Result<u64> {
        let mut file = self.file.as_file();
        let offset = file.seek(position)?;
        file.write_all(format!("{inode:020}\n").as_bytes())?;
        Ok(offset)
    }
}

impl Drop for ReaderFile {
    fn drop(&mut self) {
        if let Ok(dir) = open_subdirectory(CWD, &self.dir) {
            let _ = unlinkat(dir, &self.name, AtFlags::empty());
        }
    }
}

impl Drop for ReaderEntry {
    fn drop(&mut self) {
        let mut own_file = self.readers.own_file.lock();
        let Some(own) = &mut *own_file else {
            return;
        };
        let _ = own.write_line(SeekFrom::Start(self.offset), 0);
        own.free_lines.push(self.offset);
        own.readers -= 1;
        if own.readers == 0
            && !own.has_timer
            && let Ok(background) = thread::runtime()
        {
            own.has_timer = true;
            let at = Clock::Monotonic.now() + KEEP_UNUSED;
            Timer::set(Clock::Monotonic, background, at, self.readers.clone());
        }
    }
}

/// What was read from the reader file of any process.
struct FoundFile {
    name: PathBuf,
    holder: Holder,
    inodes: Vec<u64>,
    is_locked: bool,
}

impl FoundFile {
    /// Returns `None` if the file cannot be read or is not in this format.
    fn read(dir: &File, name: PathBuf) -> Option<Self> {
        let file = OpenFile::open_in(dir, &name)?;
        let text = read_text(file.as_file()).ok()?;
        let (first_line, lines) = text.strip_prefix("dl1 ")?.split_once('\n')?;
        let (pid, host) = first_line.split_once(' ')?;
        let inodes = lines.lines().filter_map(|line| line.parse().ok());
        Some(Self {
            name,
            holder: Holder {
                host: host.to_owned(),
                pid: pid.parse().ok()?,
            },
            inodes: inodes.filter(|&inode| inode != 0).collect(),
            is_locked: !try_lock(file.as_file(), Mode::Shared).ok()?,
        })
    }
}
