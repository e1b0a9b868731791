//! What the coordinator and a worker, in any language, say to each other: a line each, in turn.
//!
//! ```text
//! > prepare LOCK SETTING ADDRESS TASKS KEY HOT
//! < ready
//! > go START OPEN CLOSE
//! < done LOCKS BODIES CPU WAIT...
//! ```
//!
//! Times are microseconds, and those of `go` count from the Unix epoch. If `HOT` is `true`, all
//! tasks lock `KEY` and add one to `KEY:count` by GET and SET. If not, each locks `KEY:<task>`
//! around an empty body.

use std::fmt;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};

/// The `SETTING` that leaves a lock as it comes.
pub const DEFAULT: &str = "default";

pub struct Job {
    pub lock: String,
    pub setting: String,
    pub address: String,
    pub tasks: usize,
    pub key: String,
    pub hot: bool,
}

impl Job {
    pub fn parse(line: &str) -> Result<Self> {
        let words: Vec<_> = line.split(' ').collect();
        let ["prepare", lock, setting, address, tasks, key, hot] = words[..] else {
            bail!("not a job: {line:?}");
        };
        Ok(Self {
            lock: lock.into(),
            setting: setting.into(),
            address: address.into(),
            tasks: tasks.parse()?,
            key: key.into(),
            hot: hot.parse()?,
        })
    }

    pub fn counter(&self) -> String {
        format!("{}:count", self.key)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prepare {} {} {}", self.lock, self.setting, self.address)?;
        write!(f, " {} {} {}", self.tasks, self.key, self.hot)
    }
}

/// Tasks begin at `start`, are measured from `open`, and ask for nothing new after `close`.
#[derive(Clone, Copy)]
pub struct Window {
    pub start: Instant,
    pub open: Instant,
    pub close: Instant,
}

impl Window {
    pub fn parse(line: &str) -> Result<Self> {
        let ["go", start, open, close] = line.split(' ').collect::<Vec<_>>()[..] else {
            bail!("not a window: {line:?}");
        };
        let (now, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?);
        let at = |word: &str| {
            let time = Duration::from_micros(word.parse()?);
            anyhow::Ok(now + time.saturating_sub(wall))
        };
        Ok(Self {
            start: at(start)?,
            open: at(open)?,
            close: at(close)?,
        })
    }

    pub fn line(&self) -> Result<String> {
        let (now, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?);
        let [start, open, close] =
            [self.start, self.open, self.close].map(|at| (wall + (at - now)).as_micros());
        Ok(format!("go {start} {open} {close}"))
    }
}

#[derive(Default)]
pub struct Tally {
    /// Grants inside the window.
    pub locks: u64,
    /// Every body that ran, in the window or not.
    pub bodies: u64,
    /// The process's CPU time inside the window.
    pub cpu: u64,
    /// Each wait that ended in the window, and each that its close cut short.
    pub waits: Vec<u64>,
}

impl Tally {
    pub fn parse(line: &str) -> Result<Self> {
        let Some(numbers) = line.strip_prefix("done ") else {
            bail!("not a tally: {line:?}");
        };
        let numbers: Result<Vec<u64>, _> = numbers.split(' ').map(str::parse).collect();
        let [locks, bodies, cpu, ref waits @ ..] = numbers?[..] else {
            bail!("a short tally: {line:?}");
        };
        Ok(Self {
            locks,
            bodies,
            cpu,
            waits: waits.to_vec(),
        })
    }

    pub fn add(&mut self, other: Self) {
        self.locks += other.locks;
        self.bodies += other.bodies;
        self.cpu += other.cpu;
        self.waits.extend(other.waits);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "done {} {} {}", self.locks, self.bodies, self.cpu)?;
        self.waits.iter().try_for_each(|wait| write!(f, " {wait}"))
    }
}
