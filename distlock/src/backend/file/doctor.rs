//! Checks the lock directory and the files in it, for `distlock doctor`.

use std::fs::{self, DirEntry};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::fence::{COUNTER, FALLBACK_COUNTER};
use super::file_system::check_file_system;
use super::handle::is_lock_file;
use super::open_file::is_trusted_link;
use super::permissions::{DirectoryPermissions, Writers, describe};
use super::readers::READERS;
use crate::types::diagnostic::Diagnostic;

/// How many files with a problem get a row of their own.
const MAX_FILES: usize = 10;

pub(super) fn diagnose(dir: &Path) -> Vec<Diagnostic> {
    let mut diagnostics = vec![check_file_system(dir)];
    // If this fails, the check of the file system has failed in the same way.
    if let Ok(directory) = DirectoryPermissions::read(dir) {
        diagnostics.push(check_users(dir, &directory));
        diagnostics.push(check_force_release(dir, &directory));
        diagnostics.extend(check_files(dir, &directory));
    }
    diagnostics
}

fn check_users(dir: &Path, directory: &DirectoryPermissions) -> Diagnostic {
    let (metadata, writers) = (directory.metadata(), directory.writers());
    let users = match writers {
        Writers::Owner => "only the owner and root",
        Writers::Group => "the owner, the group and root",
        Writers::Everyone => "every user",
        Writers::Custom => "those whom the access control list or the mode lets write",
    };
    let remedy = if let Err(error) = directory.check_writable() {
        Some(error.to_string())
    } else if metadata.mode() & 0o003 == 0o003 && !directory.is_sticky() {
        Some(format!(
            "any user can remove a held lock's file, and the lock is then granted twice; run \
             `chmod +t {dir:?}`, or give the directory a group and mode 2770"
        ))
    } else if writers == Writers::Custom && !directory.has_default_acl() {
        Some(format!(
            "one user's files can shut out the others; run `setfacl -d -m u:<user>:rwX {dir:?}` \
             for each user, or give the directory a group and mode 2770"
        ))
    } else {
        None
    };
    let seen = format!("{users}; the directory has {}", describe(metadata));
    Diagnostic::ok("users", seen).with_remedy(remedy.as_deref())
}

fn check_force_release(dir: &Path, directory: &DirectoryPermissions) -> Diagnostic {
    let topic = "force release";
    // A user who cannot read the directory cannot lock it.
    let mode = directory.metadata().mode();
    if [6, 3, 0].iter().any(|shift| (mode >> shift) & 0o7 == 0o3) {
        let remedy = format!(
            "list fails, and a release during a force release can remove the next holder's file; \
             give read permission on {dir:?} to all who may write to it"
        );
        return Diagnostic::ok(topic, "some users cannot read the directory")
            .with_remedy(remedy.as_str());
    }
    let seen = match directory.is_sticky() && directory.writers() != Writers::Owner {
        true => {
            "only by the owner of the key's file or of the directory, or by root; with a group \
                 and mode 2770, by all its users"
        }
        false => "by all users of the directory",
    };
    Diagnostic::ok(topic, seen)
}

fn check_files(dir: &Path, directory: &DirectoryPermissions) -> Vec<Diagnostic> {
    let entries = match fs::read_dir(dir) {
        Ok(entries) => entries.flatten(),
        Err(error) => {
            let remedy = "give this user read permission on the directory";
            return vec![Diagnostic::ok("files", format!("unknown: {error}")).with_remedy(remedy)];
        }
    };
    let mut problems = entries.filter_map(|entry| check_file(&entry, directory));
    let mut diagnostics: Vec<_> = problems.by_ref().take(MAX_FILES).collect();
    match problems.count() {
        0 if diagnostics.is_empty() => {
            diagnostics.push(Diagnostic::ok(
                "files",
                "usable by all users of the directory",
            ));
        }
        0 => {}
        more => diagnostics.push(
            Diagnostic::ok("files", format!("{more} more with a problem"))
                .with_remedy("put right those above, and run doctor again"),
        ),
    }
    diagnostics
}

/// Returns `None` if the entry is in order, or is not one of this store's.
fn check_file(entry: &DirEntry, directory: &DirectoryPermissions) -> Option<Diagnostic> {
    let (path, name) = (entry.path(), entry.file_name().into_string().ok()?);
    let is_readers = name == READERS;
    let is_counter = name == COUNTER || name == FALLBACK_COUNTER;
    if !is_readers && !is_counter && !is_lock_file(&path) {
        return None;
    }
    let file = entry.metadata().ok()?;
    let (seen, remedy) = if is_readers && !file.is_dir() {
        let remedy = format!("status cannot list all readers; remove {path:?}");
        ("is not a directory".to_owned(), remedy)
    } else if is_trusted_link(&path, &file) {
        return None;
    } else if !is_readers && !file.is_file() {
        let remedy = format!("calls that need it fail; remove {path:?}");
        ("is not a regular file".to_owned(), remedy)
    } else if !is_readers && file.nlink() > 1 {
        let remedy = "it is never written, and only some users can replace it; remove one link";
        ("has a second hard link".to_owned(), remedy.to_owned())
    } else if !directory.is_shared(&file) {
        let loss = match directory.is_readable(&file) {
            _ if is_readers => "status cannot list the readers of other users",
            false => "other users cannot open it",
            // Another user replaces such a file when it needs it.
            true if !directory.is_sticky() => return None,
            true if is_counter => {
                "if the clock steps back, release 0.1.0 can repeat other users' fencing numbers"
            }
            true => "other users cannot use min_hold on its key",
        };
        let remedy = format!("{loss}; {}", directory.remedy(&path));
        (format!("has {}", describe(&file)), remedy)
    } else {
        return None;
    };
    Some(Diagnostic::ok("files", format!("{name} {seen}")).with_remedy(remedy.as_str()))
}
