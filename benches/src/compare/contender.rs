//! The locks, and the settings at which each runs.

use std::str::FromStr;

use anyhow::{Error, Result, anyhow, ensure};
use clap::ValueEnum;

use super::driver::Driver;
use super::workload::Workload;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Lock {
    Distlock,
    Rslock,
    Redisson,
    RedissonFair,
    Redsync,
    Rueidislock,
    Loop,
    Limit,
    /// No lock at all, to show that the counter catches it.
    Broken,
}

impl Lock {
    pub fn name(self) -> String {
        let value = self.to_possible_value().expect("no variant is skipped");
        value.get_name().to_owned()
    }

    pub fn driver(self) -> Driver {
        match self {
            Self::Redisson | Self::RedissonFair => Driver::Java,
            Self::Redsync | Self::Rueidislock => Driver::Go,
            _ => Driver::Rust,
        }
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Distlock | Self::Limit | Self::Broken)
    }

    /// The settings worth running beside the defaults. `--sweep` tries others.
    fn tuned(self, workload: Workload) -> &'static [u32] {
        use Workload::*;
        match (self, workload) {
            (Self::Rueidislock, _) | (Self::Redsync, Spread) => &[1],
            (Self::Redisson, Single | Spread) => &[30],
            // rslock sleeps a random whole number of ms below its delay, so at 1 it spins.
            (Self::Rslock, Fleet | FleetDelayed) => &[2],
            (Self::Redsync | Self::Loop, Fleet | FleetDelayed) => &[1],
            (Self::Rslock | Self::Redsync, Crowd | CrowdDelayed) => &[20],
            (Self::Loop, Crowd | CrowdDelayed) => &[10],
            _ => &[],
        }
    }

    fn swept(self, workload: Workload) -> &'static [u32] {
        match self {
            Self::Rslock if workload.is_hot() => &[1, 2, 5, 10, 20, 50],
            Self::Redsync | Self::Loop if workload.is_hot() => &[0, 1, 2, 5, 10, 20],
            Self::Redisson | Self::RedissonFair => &[30],
            _ => self.tuned(workload),
        }
    }
}

/// A lock at its defaults, or at one setting.
#[derive(Clone, Copy, PartialEq)]
pub struct Contender {
    pub lock: Lock,
    pub setting: Option<u32>,
}

impl Contender {
    pub fn all() -> Vec<Self> {
        let locks = Lock::value_variants()
            .iter()
            .filter(|&&lock| lock != Lock::Broken);
        locks
            .map(|&lock| Self {
                lock,
                setting: None,
            })
            .collect()
    }

    /// What runs on `workload` for this name on the command line.
    pub fn variants(self, workload: Workload, sweep: bool) -> Vec<Self> {
        let settings = match self.lock {
            Lock::Limit | Lock::Broken if !workload.is_hot() => return Vec::new(),
            _ if self.setting.is_some() => &[],
            lock if sweep => lock.swept(workload),
            lock => lock.tuned(workload),
        };
        let tuned = settings.iter().map(|&setting| Self {
            setting: Some(setting),
            ..self
        });
        [self].into_iter().chain(tuned).collect()
    }

    pub fn label(self) -> String {
        let name = match self.lock {
            Lock::Redisson => "Redisson RLock".into(),
            Lock::RedissonFair => "Redisson fair".into(),
            Lock::Loop => "SET NX loop".into(),
            Lock::Limit => "limit (tokio Mutex)".into(),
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
