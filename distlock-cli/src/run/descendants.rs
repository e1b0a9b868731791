//! The processes that a command has started, whichever process group they are in.
//!
//! On Linux, a child subreaper becomes the parent of each descendant whose own parent ends. So
//! `/proc` shows all of them below it, and they have all ended once it has no child. Other systems
//! have neither, and only process groups can be used there.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

#[derive(Clone, Copy)]
pub struct Process {
    pub id: Pid,
    pub parent: Pid,
    pub group: Pid,
}

/// Makes this process a child subreaper, and answers whether it could.
pub fn adopt_orphans() -> bool {
    #[cfg(target_os = "linux")]
    return has_proc() && nix::sys::prctl::set_child_subreaper(true).is_ok();
    #[cfg(not(target_os = "linux"))]
    false
}

/// A `/proc` of another PID namespace would give the ids of the wrong processes.
#[cfg(target_os = "linux")]
fn has_proc() -> bool {
    procfs::process::Process::myself().is_ok_and(|this| this.pid == Pid::this().as_raw())
}

#[cfg(target_os = "linux")]
fn all_processes() -> Vec<Process> {
    let all = procfs::process::all_processes().ok().filter(|_| has_proc());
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

/// A snapshot, to be used at once, since an id is given out again some time after its process ends.
pub struct Descendants(Vec<Process>);

impl Descendants {
    pub fn of(ancestor: Pid) -> Self {
        Self::from_roots(|process| process.parent == ancestor)
    }

    /// The processes that `is_root` picks, and all below them. A parent comes before its children.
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

    /// Signals `groups` in order, and then each descendant outside them, once.
    pub fn signal(&self, groups: &[Pid], signal: Signal) {
        // A signal to a group also reaches the members that were started after the snapshot.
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

    pub fn outside(mut self, group: Pid) -> Self {
        self.0.retain(|process| process.group != group);
        self
    }
}

/// Kills the descendants of this subreaper until none is left, since one may fork meanwhile.
/// `have_ended` may wait for the time that it is given.
pub fn kill_all(mut have_ended: impl FnMut(Duration) -> bool) {
    let mut pause = Duration::from_millis(1);
    loop {
        Descendants::of(Pid::this()).signal(&[], Signal::SIGKILL);
        if have_ended(pause) {
            return;
        }
        // One that belongs to another user cannot be killed, and may run for long.
        pause = Duration::from_millis(250).min(pause * 2);
    }
}
