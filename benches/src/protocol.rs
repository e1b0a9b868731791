//! The protocol between the benchmark and its worker processes, which are written in Rust, Go and
//! Java. They exchange lines over the worker's standard input (`>`) and output (`<`):
//!
//! ```text
//! > prepare LOCK SETTING ADDRESS TASKS KEY MODE
//! > arrivals AFTER NUMBER...     (only in the open loop)
//! < ready
//! > go START OPEN CLOSE
//! < done LOCKS BODIES CPU WAIT...
//! ```
//!
//! `prepare` carries a [`Job`], `arrivals` a [`Schedule`], `go` a [`Window`] and `done` the
//! [`Measurements`]. All times are in microseconds, and those of `go` count from the Unix epoch.
//!
//! `ADDRESS` is the `host:port` of a Redis server. For another store it is what the lock's own client
//! connects to, such as a JDBC URL, and `MODE` is `own-keys`.
//!
//! `MODE` is one of these:
//!
//! - `own-keys`: Each task locks `KEY:<task>` again and again, with an empty body.
//! - `one-key`: Every task locks `KEY` again and again.
//! - `open-loop`: For each arrival, a new task locks `KEY:<NUMBER>` once. It starts `AFTER` from `START`,
//!   and its wait counts from then. At most `TASKS` of them run at once, and later ones wait for a place.
//!   None starts after `CLOSE`.
//!
//! In the last two, the body adds one to `<the locked key>:count` with a GET and a SET.

use std::fmt;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Error, Result, bail};
use clap::ValueEnum;

/// The `SETTING` that leaves a lock at its defaults.
pub const DEFAULT: &str = "default";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    OwnKeys,
    OneKey,
    OpenLoop,
}

/// The Redis key that bodies increment under the lock `key`.
pub fn counter(key: &str) -> String {
    format!("{key}:count")
}

/// What a worker is to run in one measurement.
pub struct Job {
    pub lock: String,
    pub setting: String,
    pub address: String,
    pub tasks: usize,
    pub key: String,
    pub mode: Mode,
}

impl Job {
    pub fn parse(line: &str) -> Result<Self> {
        let words: Vec<_> = line.split(' ').collect();
        let ["prepare", lock, setting, address, tasks, key, mode] = words[..] else {
            bail!("not a job: {line:?}");
        };
        Ok(Self {
            lock: lock.into(),
            setting: setting.into(),
            address: address.into(),
            tasks: tasks.parse()?,
            key: key.into(),
            mode: Mode::from_str(mode, false).map_err(Error::msg)?,
        })
    }

    /// The key of one task, or of one arrival.
    pub fn numbered_key(&self, number: impl fmt::Display) -> String {
        format!("{}:{number}", self.key)
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mode = self.mode.to_possible_value().ok_or(fmt::Error)?;
        write!(f, "prepare {} {} {}", self.lock, self.setting, self.address)?;
        write!(f, " {} {} {}", self.tasks, self.key, mode.get_name())
    }
}

/// One request of the open loop.
#[derive(Clone, Copy)]
pub struct Arrival {
    /// The time from the window's `start` to the arrival.
    pub after: Duration,
    pub key: u32,
}

/// The requests that one worker gets, in the order of their arrival.
#[derive(Clone, Default)]
pub struct Schedule {
    pub arrivals: Vec<Arrival>,
}

impl Schedule {
    pub fn parse(line: &str) -> Result<Self> {
        let words: Vec<_> = line.split(' ').collect();
        let ["arrivals", ref numbers @ ..] = words[..] else {
            bail!("not a schedule: {line:?}");
        };
        let (pairs, []) = numbers.as_chunks() else {
            bail!("an arrival has no key: {line:?}");
        };
        let arrival = |[after, key]: &[&str; 2]| {
            Ok(Arrival {
                after: Duration::from_micros(after.parse()?),
                key: key.parse()?,
            })
        };
        let arrivals = pairs.iter().map(arrival).collect::<Result<_>>()?;
        Ok(Self { arrivals })
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "arrivals")?;
        let mut arrivals = self.arrivals.iter();
        arrivals.try_for_each(|it| write!(f, " {} {}", it.after.as_micros(), it.key))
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

    /// Counts one request, whose body began at `granted` if it ran.
    pub fn record(&mut self, window: Window, requested: Instant, granted: Option<Instant>) {
        self.bodies += u64::from(granted.is_some());
        let waited_until = granted.map_or(window.close, |at| at.min(window.close));
        if waited_until >= window.open {
            self.locks += u64::from(waited_until < window.close);
            self.waits
                .push((waited_until - requested).as_micros() as u64);
        }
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
