//! The protocol between the benchmark and its worker processes, which are written in Rust, Go and
//! Java. They exchange lines over the worker's standard input (`>`) and output (`<`):
//!
//! ```text
//! > prepare LOCK SETTING ADDRESS TASKS KEY CONTENDED
//! < ready
//! > go START OPEN CLOSE
//! < done LOCKS BODIES CPU WAIT...
//! ```
//!
//! `prepare` carries a [`Job`], `go` a [`Window`] and `done` the [`Measurements`]. All times are in
//! microseconds, and those of `go` count from the Unix epoch.
//!
//! `ADDRESS` is the `host:port` of a Redis server. For another store it is what the lock's own client
//! connects to, such as a JDBC URL, and the job is not contended.
//!
//! If `CONTENDED` is `true`, every task locks `KEY`, and its body adds one to `KEY:count` with a GET
//! and a SET. Otherwise each task locks `KEY:<task>` and has an empty body.

use std::fmt;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};

/// The `SETTING` that leaves a lock at its defaults.
pub const DEFAULT: &str = "default";

/// What a worker is to run in one measurement.
pub struct Job {
    pub lock: String,
    pub setting: String,
    pub address: String,
    pub tasks: usize,
    pub key: String,
    pub is_contended: bool,
}

impl Job {
    pub fn parse(line: &str) -> Result<Self> {
        let words: Vec<_> = line.split(' ').collect();
        let ["prepare", lock, setting, address, tasks, key, is_contended] = words[..] else {
            bail!("not a job: {line:?}");
        };
        Ok(Self {
            lock: lock.into(),
            setting: setting.into(),
            address: address.into(),
            tasks: tasks.parse()?,
            key: key.into(),
            is_contended: is_contended.parse()?,
        })
    }

    /// The Redis key that contended bodies increment.
    pub fn counter(&self) -> String {
        format!("{}:count", self.key)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prepare {} {} {}", self.lock, self.setting, self.address)?;
        write!(f, " {} {} {}", self.tasks, self.key, self.is_contended)
    }
}

/// The timing of one measurement. Tasks begin at `start`, are measured from `open`, and begin no
/// new acquire after `close`.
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

/// What one task or worker measured, or the sum of several.
#[derive(Default)]
pub struct Measurements {
    /// The number of grants inside the window.
    pub locks: u64,
    /// The number of bodies that ran, inside the window or not.
    pub bodies: u64,
    /// The process's CPU time inside the window.
    pub cpu: u64,
    /// The length of each wait that ended inside the window. A wait that was still pending at the
    /// close is included with its length until then.
    pub waits: Vec<u64>,
}

impl Measurements {
    pub fn parse(line: &str) -> Result<Self> {
        let Some(numbers) = line.strip_prefix("done ") else {
            bail!("not measurements: {line:?}");
        };
        let numbers: Result<Vec<u64>, _> = numbers.split(' ').map(str::parse).collect();
        let [locks, bodies, cpu, ref waits @ ..] = numbers?[..] else {
            bail!("too few measurements: {line:?}");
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

impl fmt::Display for Measurements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "done {} {} {}", self.locks, self.bodies, self.cpu)?;
        self.waits.iter().try_for_each(|wait| write!(f, " {wait}"))
    }
}
