//! The locks that are compared, and the settings at which each runs.
//!
//! A *contender* is one lock at one setting. A *peer* is any distributed lock other than distlock.

use std::str::FromStr;

use anyhow::{Error, Result, anyhow, ensure};
use clap::ValueEnum;

use super::language::Language;
use super::workload::Workload;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Lock {
    Distlock,
    /// distlock with `await_release(false)`.
    DistlockNoAwait,
    /// distlock with a `local_handoff` of zero.
    DistlockNoHandoff,
    Rslock,
    Redisson,
    RedissonFair,
    Redsync,
    Rueidislock,
    /// A hand-written lock that polls with `SET NX PX`.
    Loop,
    /// A mutex within one process, as the limit of what a distributed lock could reach.
    #[value(name = "limit")]
    LocalMutex,
    /// No lock at all. It shows that the check of the counter can fail.
    Broken,
}

impl Lock {
    pub fn name(self) -> String {
        let value = self.to_possible_value().expect("no variant is skipped");
        value.get_name().to_owned()
    }

    pub fn language(self) -> Language {
        match self {
            Self::Redisson | Self::RedissonFair => Language::Java,
            Self::Redsync | Self::Rueidislock => Language::Go,
            _ => Language::Rust,
        }
    }

    pub fn is_distlock(self) -> bool {
        matches!(
            self,
            Self::Distlock | Self::DistlockNoAwait | Self::DistlockNoHandoff
        )
    }

    pub fn is_peer(self) -> bool {
        !self.is_distlock() && !matches!(self, Self::LocalMutex | Self::Broken)
    }

    /// The builder's call by which this lock differs from distlock at its defaults.
    pub fn builder_call(self) -> Option<&'static str> {
        match self {
            Self::DistlockNoAwait => Some("await_release(false)"),
            Self::DistlockNoHandoff => Some("local_handoff(0)"),
            _ => None,
        }
    }

    /// Returns whether this lock runs on `workload` when the command line names no lock.
    fn runs_by_default(self, workload: Workload) -> bool {
        match self {
            Self::DistlockNoAwait => workload == Workload::Single,
            Self::DistlockNoHandoff | Self::Broken => false,
            _ => true,
        }
    }

    /// The settings that run in addition to the defaults. They are the best that `--sweep` found.
    fn tuned_settings(self, workload: Workload) -> &'static [u32] {
        use Workload::*;
        match (self, workload) {
            (Self::Rueidislock, _) | (Self::Redsync, ManyKeys) => &[1],
            (Self::Redisson, Single | ManyKeys) => &[30],
            // rslock sleeps for a random whole number of milliseconds below its delay, so with a
            // delay of 1 it would never sleep.
            (Self::Rslock, ManyProcesses | ManyProcessesDelayed) => &[2],
            // In the open loop the best settings are those that never sleep, so those run too.
            (Self::Rslock, OpenLoop) => &[1, 2],
            (Self::Redsync | Self::Loop, OpenLoop) => &[0, 1],
            (Self::Redsync | Self::Loop, ManyProcesses | ManyProcessesDelayed) => &[1],
            (Self::Rslock | Self::Redsync, ManyTasks | ManyTasksDelayed) => &[20],
            (Self::Loop, ManyTasks | ManyTasksDelayed) => &[10],
            _ => &[],
        }
    }

    /// The settings that `--sweep` tries.
    fn sweep_settings(self, workload: Workload) -> &'static [u32] {
        match self {
            Self::Rslock if workload.is_contended() => &[1, 2, 5, 10, 20, 50],
            Self::Redsync | Self::Loop if workload.is_contended() => &[0, 1, 2, 5, 10, 20],
            Self::Redisson | Self::RedissonFair => &[30],
            _ => self.tuned_settings(workload),
        }
    }
}

/// A lock at its defaults, or at one setting.
#[derive(Clone, Copy, PartialEq)]
pub struct Contender {
    pub lock: Lock,
    /// The retry delay in milliseconds, rueidislock's key majority, or Redisson's fixed lease in
    /// seconds.
    pub setting: Option<u32>,
}

impl Contender {
    /// The locks that run on `workload` when the command line names none.
    pub fn defaults(workload: Workload) -> Vec<Self> {
        let locks = Lock::value_variants()
            .iter()
            .filter(|lock| lock.runs_by_default(workload));
        locks
            .map(|&lock| Self {
                lock,
                setting: None,
            })
            .collect()
    }

    /// Expands a name from the command line into the contenders that run on `workload`. A name
    /// without a setting also runs at its tuned settings.
    pub fn variants(self, workload: Workload, sweep: bool) -> Vec<Self> {
        let settings = match self.lock {
            Lock::LocalMutex | Lock::Broken if !workload.is_contended() => return Vec::new(),
            _ if self.setting.is_some() => &[],
            lock if sweep => lock.sweep_settings(workload),
            lock => lock.tuned_settings(workload),
        };
        let tuned = settings.iter().map(|&setting| Self {
            setting: Some(setting),
            ..self
        });
        [self].into_iter().chain(tuned).collect()
    }

    pub fn label(self) -> String {
        if let Some(call) = self.lock.builder_call() {
            return format!("distlock, {call}");
        }
        let name = match self.lock {
            Lock::Redisson => "Redisson RLock".into(),
            Lock::RedissonFair => "Redisson fair".into(),
            Lock::Loop => "SET NX loop".into(),
            Lock::LocalMutex => "limit (tokio Mutex)".into(),
            lock => lock.name(),
        };
        match (self.setting, self.lock) {
            (None, _) => name,
            (Some(n), Lock::Rueidislock) => format!("{name}, majority {n}"),
            (Some(n), Lock::Redisson | Lock::RedissonFair) => format!("{name}, {n} s lease"),
            (Some(n), Lock::Redsync) => format!("{name}, retry {n} ms, big pool"),
            (Some(n), _) => format!("{name}, retry {n} ms"),
        }
    }
}

impl FromStr for Contender {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, setting) = match text.split_once('@') {
            Some((name, setting)) => (name, Some(setting.parse()?)),
            None => (text, None),
        };
        let lock = Lock::from_str(name, true).map_err(|_| anyhow!("--help lists the locks"))?;
        ensure!(
            setting.is_none() || lock.is_peer(),
            "{name} takes no setting"
        );
        ensure!(
            (lock, setting) != (Lock::Rslock, Some(0)),
            "rslock needs at least 1 ms"
        );
        Ok(Self { lock, setting })
    }
}
