//! Finds and signals the processes that a command has started, whichever group they are in.
//!
//! On Linux, a process that is a *child subreaper* (see prctl(2)) becomes the parent of each of its
//! descendants whose own parent ends. That gives two invariants:
//!
//! - Every descendant can be found by following the parent ids in `/proc`.
//! - When the subreaper has no child left, all of its descendants have ended.
//!
//! On other systems, or without a usable `/proc`, a snapshot is empty, and only the process groups
//! that the caller names are signalled.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub(super) struct Process {
    pub id: Pid,
    pub parent: Pid,
    pub group: Pid,
}

/// Makes this process a child subreaper, and returns whether that succeeded. It does not try unless
/// `/proc` is usable, because the adopted processes could not be found.
pub(super) fn become_subreaper() -> bool {
    #[cfg(target_os = "linux")]
    return is_proc_usable() && nix::sys::prctl::set_child_subreaper(true).is_ok();
    #[cfg(not(target_os = "linux"))]
    false
}

/// Whether `/proc` is mounted and belongs to our PID namespace. That of another namespace would
/// give the ids of the wrong processes.
#[cfg(target_os = "linux")]
fn is_proc_usable() -> bool {
    procfs::process::Process::myself().is_ok_and(|this| this.pid == Pid::this().as_raw())
}

#[cfg(target_os = "linux")]
fn all_processes() -> Vec<Process> {
    let all = procfs::process::all_processes()
        .ok()
        .filter(|_| is_proc_usable());
    (all.into_iter().flatten())
        .filter_map(|process| process.ok()?.stat().ok())
        .map(|stat| Process {
            id: Pid::from_raw(stat.pid),
            parent: Pid::from_raw(stat.ppid),
            group: Pid::from_raw(stat.pgrp),
        })
        .collect()
}

#[cfg(not(target_os = "linux"))]
fn all_processes() -> Vec<Process> {
    Vec::new()
}

/// A snapshot of part of the process tree. Use it at once, because the id of a process that has
/// ended is later given to another process.
pub(super) struct Descendants(Vec<Process>);

impl Descendants {
    /// All the processes below `ancestor`, which is not itself included.
    pub fn of(ancestor: Pid) -> Self {
        Self::from_roots(|process| process.parent == ancestor)
    }

    /// The processes that `is_root` selects, followed by their descendants, parents first.
    pub fn from_roots(is_root: impl Fn(&Process) -> bool) -> Self {
        let (mut found, mut children) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for process in all_processes() {
            match is_root(&process) {
                true => found.push(process),
                false => children.entry(process.parent).or_default().push(process),
            }
        }
        let mut next = 0;
        while let Some(parent) = found.get(next).map(|process| process.id) {
            found.extend(children.remove(&parent).unwrap_or_default());
            next += 1;
        }
        Self(found)
    }

    /// Signals `groups` in order, and then the processes of the snapshot that are outside them. No
    /// process is signalled twice.
    pub fn signal(&self, groups: &[Pid], signal: Signal) {
        // Where a descendant leads a group, signal the whole group. That also reaches the members
        // that were started after the snapshot.
        let leaders = self.0.iter().filter(|process| process.id == process.group);
        let mut signalled = HashSet::new();
        for group in groups
            .iter()
            .copied()
            .chain(leaders.map(|leader| leader.id))
        {
            if signalled.insert(group) {
                let _ = killpg(group, signal);
            }
        }
        for process in self.0.iter().filter(|it| !signalled.contains(&it.group)) {
            let _ = kill(process.id, signal);
        }
    }

    /// Removes the members of `group` from the snapshot.
    pub fn outside(mut self, group: Pid) -> Self {
        self.0.retain(|process| process.group != group);
        self
    }
}

/// Kills the descendants of this subreaper. It repeats that until `have_ended` returns `true`,
/// because a process may fork between the snapshot and the signal.
///
/// `have_ended` is given the pause between two rounds, and should wait that long if any are left.
pub(super) fn kill_all(mut have_ended: impl FnMut(Duration) -> bool) {
    let mut pause = Duration::from_millis(1);
    loop {
        Descendants::of(Pid::this()).signal(&[], Signal::SIGKILL);
        if have_ended(pause) {
            return;
        }
        // Back off, because another user's process cannot be killed and may run for a long time.
        pause = Duration::from_millis(250).min(pause * 2);
    }
}
