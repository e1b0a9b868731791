//! `file://`: locks between the processes of one host, built on the operating system's file locks.
//!
//! Each key is a file in one directory. The file is named by the SHA-256 of the prefix and the key,
//! so that a user's text never reaches a path. The system frees a file lock when its process ends,
//! so a grant needs no expiry.
//!
//! - `store.rs` opens the store, and has `status`, `list` and `force_release`.
//! - `handle.rs` acquires and releases a key. Its header gives the algorithm and its invariants.
//! - `record.rs` is the text in a lock file, which describes the holder.
//! - `readers.rs` records the readers of shared locks, so that `status` can name them all.
//! - `fence.rs` is the counter for fencing numbers.
//! - `doctor.rs` checks the directory for `distlock doctor`, and `file_system.rs` its file system.
//! - `open_file.rs` opens a file that another user may have put in the directory.
//! - `create.rs` creates a file so that the directory's other users can use it.
//! - `permissions.rs` works out who those users are, and explains a permission error.
//! - `os_lock.rs` wraps the system's file locks.
//!
//! The store needs the advisory locks of Unix. Those of Windows are mandatory, so a waiter could not
//! read an exclusive holder's record, and a shared holder could not write its own.

mod create;
mod doctor;
mod fence;
mod file_system;
mod handle;
mod open_file;
mod os_lock;
mod permissions;
mod readers;
mod record;
mod store;

pub(super) use self::store::open;
