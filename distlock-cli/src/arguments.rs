//! The command line. clap prints the doc comments of the subcommands and their fields as the help.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

/// Runs commands under a distributed lock, and shows who holds which.
#[derive(Parser)]
#[command(name = "distlock", version)]
pub struct Arguments {
    /// The store, such as redis://127.0.0.1:6379
    #[arg(long, env = "DISTLOCK_URL", global = true, hide_env_values = true)]
    pub url: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command while holding a lock; exit with its code, or with 75 if the lock is busy
    Run(RunArguments),
    /// Show who holds a lock
    Status {
        key: String,
        /// Print an object, or null if the lock is free
        #[arg(long)]
        json: bool,
    },
    /// Show the locks that are held
    List {
        /// Only keys that begin with this text
        #[arg(default_value = "", hide_default_value = true)]
        prefix: String,
        /// Print an array of objects
        #[arg(long)]
        json: bool,
    },
    /// Take a lock from its holder, who goes on until its next renewal
    Release {
        key: String,
        /// Confirm that two holders may overlap
        #[arg(long, required = true)]
        force: bool,
    },
    /// Check the store's setup; exit with 1 if something needs a remedy
    Doctor,
    /// What `run` starts beside its command
    #[command(name = "__watch", hide = true)]
    Watchdog,
    /// What `run` starts to make its command's process group
    #[command(name = "__lead", hide = true)]
    GroupLeader,
}

#[derive(Args)]
pub struct RunArguments {
    pub key: String,
    /// How long the lock outlives a holder that died; it is renewed while the command runs
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    pub ttl: Duration,
    /// How long to wait for the lock: 0s tries once, and forever has no limit
    #[arg(long, default_value = "5s", value_parser = parse_wait)]
    pub wait: Wait,
    /// Keep the key taken at least this long, so that a quick job runs once
    #[arg(long, default_value = "0s", value_parser = parse_duration)]
    pub min_hold: Duration,
    /// The program and its arguments, which no shell reads
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

/// The value of `--wait`, in which `None` means no limit. It is a type of its own because clap
/// would read a plain `Option` as a flag that may be left out.
#[derive(Clone, Copy)]
pub struct Wait(pub Option<Duration>);

fn parse_wait(text: &str) -> Result<Wait, String> {
    match text.trim() {
        "forever" => Ok(Wait(None)),
        _ => parse_duration(text).map(Some).map(Wait),
    }
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    // humantime panics when a carry from the nanoseconds overflows the seconds, so numbers that are
    // large enough for that must not reach it.
    if text
        .split(|c: char| !c.is_ascii_digit())
        .any(|number| number.len() > 9)
    {
        return Err("a number in it has more than 9 digits".to_owned());
    }
    humantime::parse_duration(text.trim()).map_err(|error| error.to_string())
}
