//! Who may use a lock directory, and which permissions its files therefore need.
//!
//! Whoever may write to the directory may take its locks, and so must be able to read and write its
//! files, whatever the umask of the process that created them. Nobody else is given anything.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::process::geteuid;

const ROOT: u32 = 0;
const STICKY: u32 = 0o1000;
const SET_GROUP_ID: u32 = 0o2000;

/// The users who may create files in a directory, besides root.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writers {
    Owner,
    /// The owner and the directory's group.
    Group,
    Everyone,
    /// Those in an access control list, or everyone except the group. No mode of a file is sure to
    /// admit only these users, so the mode is left to the umask or to the default list.
    Custom,
}

/// The owner and the mode of a lock directory. They are read at each use, as they may be changed.
pub(super) struct DirectoryPermissions<'a> {
    path: &'a Path,
    metadata: Metadata,
}

impl<'a> DirectoryPermissions<'a> {
    pub(super) fn new(path: &'a Path, metadata: Metadata) -> Self {
        Self { path, metadata }
    }

    pub(super) fn read(path: &'a Path) -> io::Result<Self> {
        Ok(Self::new(path, fs::metadata(path)?))
    }

    /// Those of the directory that contains `file`.
    pub(super) fn of_parent(file: &'a Path) -> io::Result<Self> {
        Self::read(parent(file))
    }

    pub(super) fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub(super) fn writers(&self) -> Writers {
        let may_create = |bits| self.metadata.mode() & bits == bits;
        match (may_create(0o030), may_create(0o003)) {
            (false, false) => Writers::Owner,
            (false, true) => Writers::Custom,
            // With a list, the group's bits are only the limit for all of its entries.
            (true, _) if has_attribute(self.path, "system.posix_acl_access") => Writers::Custom,
            (true, false) => Writers::Group,
            (true, true) => Writers::Everyone,
        }
    }

    pub(super) fn has_default_acl(&self) -> bool {
        has_attribute(self.path, "system.posix_acl_default")
    }

    /// Whether nobody but this user and root can put a file in the directory.
    pub(super) fn is_private(&self) -> bool {
        self.metadata.mode() & 0o022 == 0 && self.metadata.uid() == geteuid().as_raw()
    }

    pub(super) fn is_sticky(&self) -> bool {
        self.metadata.mode() & STICKY != 0
    }

    /// Fails with the cause and the remedy if this user may not create files in the directory.
    pub(super) fn check_writable(&self) -> io::Result<()> {
        let access = Access::WRITE_OK | Access::EXEC_OK;
        match accessat(CWD, self.path, access, AtFlags::EACCESS) {
            Err(rustix::io::Errno::ACCESS) => Err(refusal(format!(
                "permission denied: user {} may not create files in the directory, which has {}; \
                 give its users a common group and run `chgrp <group> {path:?}` and `chmod 2770 \
                 {path:?}`, or use another directory",
                geteuid().as_raw(),
                describe(&self.metadata),
                path = self.path,
            ))),
            _ => Ok(()),
        }
    }

    /// Whether the sticky bit lets this user remove or replace `file`.
    pub(super) fn may_remove(&self, file: &Metadata) -> bool {
        !self.is_sticky() || [ROOT, file.uid(), self.metadata.uid()].contains(&geteuid().as_raw())
    }

    /// Whether all who may write to the directory may also read and write `file`.
    pub(super) fn is_shared(&self, file: &Metadata) -> bool {
        self.all_writers_have(file, 0o666)
    }

    /// Whether all who may write to the directory may read `file`, and so lock it.
    pub(super) fn is_readable(&self, file: &Metadata) -> bool {
        self.all_writers_have(file, 0o444)
    }

    /// `access` has the same bits for the owner, the group and all others.
    fn all_writers_have(&self, file: &Metadata, access: u32) -> bool {
        let has = |classes: u32| file.mode() & access & classes == access & classes;
        has(0o777)
            || match self.writers() {
                Writers::Owner => [ROOT, file.uid()].contains(&self.metadata.uid()),
                Writers::Group => has(0o770) && file.gid() == self.metadata.gid(),
                Writers::Everyone => false,
                Writers::Custom => has(0o770),
            }
    }

    /// Opens a file or a subdirectory to all who may write to the directory. The caller must have
    /// created it just now, since a file that it merely found may be any file of the system.
    ///
    /// Failures are ignored, because some file systems have no modes, and only root may give a file
    /// away. A user who is then shut out gets an error that names the remedy.
    pub(super) fn share(&self, file: &File, created: &Metadata) {
        let (owner, group) = (self.metadata.uid(), self.metadata.gid());
        let writers = self.writers();
        let join_group = || created.gid() == group || fchown(file, None, Some(group)).is_ok();
        let classes = match writers {
            Writers::Everyone => 0o777,
            Writers::Group if join_group() => 0o770,
            _ => 0o700,
        };
        let added = match created.is_dir() {
            true => classes | (self.metadata.mode() & (STICKY | SET_GROUP_ID)),
            false => classes & 0o666,
        };
        if created.mode() & added != added {
            let _ = file.set_permissions(Permissions::from_mode((created.mode() & 0o7777) | added));
        }
        if writers != Writers::Everyone && created.uid() == ROOT && owner != ROOT {
            let _ = fchown(file, Some(owner), None);
        }
    }

    /// What to do so that [`is_shared`](Self::is_shared) holds for the file at `path`.
    pub(super) fn remedy(&self, path: &Path) -> String {
        let (owner, group) = (self.metadata.uid(), self.metadata.gid());
        let commands = match self.writers() {
            Writers::Owner => format!("`chown {owner} {path:?}` and `chmod u+rwX {path:?}`"),
            Writers::Group => {
                format!("`chown {owner}:{group} {path:?}` and `chmod ug+rwX {path:?}`")
            }
            Writers::Everyone => format!("`chmod a+rwX {path:?}`"),
            Writers::Custom => format!("`setfacl -m u:<user>:rwX {path:?}`"),
        };
        format!("run {commands} as root")
    }
}

/// The directory that contains `file`.
pub(super) fn parent(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

/// The owner, the group and the mode, for a message.
pub(super) fn describe(file: &Metadata) -> String {
    let (owner, group, mode) = (file.uid(), file.gid(), file.mode() & 0o7777);
    format!("owner {owner}, group {group} and mode {mode:o}")
}

/// An error that no retry can cure. The message must name the cause and the remedy.
pub(super) fn refusal(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, message)
}

/// Adds the cause and the remedy to an error from opening or creating the file at `path`.
pub(super) fn explain(path: &Path, error: io::Error) -> io::Error {
    if error.kind() != io::ErrorKind::PermissionDenied {
        return error;
    }
    let Ok(directory) = DirectoryPermissions::of_parent(path) else {
        return refusal(format!(
            "{error}; give this user search permission on each directory above {:?}",
            parent(path)
        ));
    };
    match (directory.check_writable(), fs::symlink_metadata(path)) {
        (Err(explained), _) => explained,
        (Ok(()), Ok(file)) => refusal(format!(
            "permission denied: the file has {}; {}",
            describe(&file),
            directory.remedy(path)
        )),
        (Ok(()), Err(_)) => error,
    }
}

#[cfg(target_os = "linux")]
fn has_attribute(path: &Path, name: &str) -> bool {
    // With an empty buffer, this only asks for the value's length.
    rustix::fs::getxattr(path, name, &mut [0_u8; 0]).is_ok()
}

/// Only Linux keeps access control lists in extended attributes.
#[cfg(not(target_os = "linux"))]
fn has_attribute(_path: &Path, _name: &str) -> bool {
    false
}
