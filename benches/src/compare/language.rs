//! Builds and starts the worker program of each language.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::in_repository;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    Rust,
    Java,
    Go,
}

const GO_WORKER: &str = "target/bench/go-worker";

impl Language {
    /// Returns a program that this language needs and that is not installed, if there is one.
    pub fn missing_tool(self) -> Option<&'static str> {
        let tools: &[&str] = match self {
            Self::Rust => &[],
            Self::Java => &["java", "mvn"],
            Self::Go => &["go"],
        };
        tools
            .iter()
            .copied()
            .find(|tool| which::which(tool).is_err())
    }

    pub fn build(self) -> Result<()> {
        let mut command;
        match self {
            Self::Rust => return Ok(()),
            Self::Java => {
                command = Command::new("mvn");
                command.current_dir(in_repository("benches/java"));
                command.args(["-q", "-B", "compile", "dependency:copy-dependencies"]);
            }
            Self::Go => {
                command = Command::new("go");
                command.current_dir(in_repository("benches/go"));
                command
                    .args(["build", "-buildvcs=false", "-o"])
                    .arg(in_repository(GO_WORKER));
            }
        }
        eprintln!("building the {self:?} worker");
        let status = command.stdout(std::io::stderr()).status()?;
        ensure!(status.success(), "the {self:?} worker did not build");
        Ok(())
    }

    /// The command that starts a worker. `quick_jit` restricts a JVM to its first-tier compiler.
    pub fn command(self, quick_jit: bool) -> Result<Command> {
        let mut command;
        match self {
            Self::Rust => {
                command = Command::new(std::env::current_exe()?);
                command.arg("worker");
            }
            Self::Java => {
                command = Command::new("java");
                command.current_dir(in_repository("target/bench/java"));
                // This garbage collector has the highest throughput, and runs nothing in the
                // background.
                command.args(["-XX:+UseParallelGC", "-Xms256m", "-Xmx512m"]);
                if quick_jit {
                    command.args(["-XX:TieredStopAtLevel=1", "-XX:CompileThresholdScaling=0.2"]);
                }
                command.args(["-cp", "classes:dependency/*", "Worker"]);
            }
            Self::Go => command = Command::new(in_repository(GO_WORKER)),
        }
        Ok(command)
    }
}
