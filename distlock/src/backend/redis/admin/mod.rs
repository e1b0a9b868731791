//! What the backends share for an operator's commands. No lock is acquired or renewed through here.
//!
//! A backend's `list` scans every primary for keys, and then requests the status of each
//! (`list.rs`). Its `force_release` uses the same file to check that a key is a lock and not data.
//! Its `diagnose` reads each primary's `INFO`, and tries every command that it needs (`doctor.rs`).
//! It also reports what the handshake has found (`connection_check.rs`).

mod connection_check;
mod doctor;
mod list;

pub(super) use self::doctor::{NATIVE_COMMANDS, NO_SCRIPTS_COMMANDS, REDISSON_COMMANDS, diagnose};
pub(super) use self::list::{
    can_force_release, list, not_a_lock, retain_locks, scan_keys, statuses,
};
