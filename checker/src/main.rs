//! The command line of the checker. docs/checker.md describes it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, ValueEnum};
use distlock_checker::{
    Deployment, Fault, Flaw, Plan, Report, WORKERS, old_worker, summary, worker,
};

/// Checks distlock's guarantees under faults, on real servers that it starts.
#[derive(Parser)]
enum Command {
    /// Runs a round on each deployment in parallel, and fails if any breaks a rule.
    Run(Run),
    /// Runs one worker process. The checker starts these itself.
    #[command(hide = true)]
    Worker(worker::Options),
}

#[derive(Args)]
struct Run {
    /// The deployments to run [default: all].
    #[arg(long = "deployment", alias = "form", value_delimiter = ',')]
    deployments: Vec<Deployment>,
    /// The faults to inject [default: all that a deployment has].
    #[arg(long = "fault", value_delimiter = ',')]
    faults: Vec<Fault>,
    /// Fixes the order of the faults, their victims and their durations.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// For how long to keep injecting faults.
    #[arg(long, default_value_t = 165)]
    seconds: u64,
    /// The longest that a task pauses between two locks.
    #[arg(long, default_value_t = 300)]
    pause_ms: u64,
    /// How many more tasks each worker has, on keys that are seldom contended.
    #[arg(long, alias = "crowd", default_value_t = 4)]
    extra_tasks: usize,
    /// How many of the three workers run the first release, on the deployments that it supports. It is
    /// built from the git history.
    #[arg(long, default_value_t = 0, conflicts_with = "flaw")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=WORKERS as u64))]
    old_workers: usize,
    /// Tests a broken lock in place of distlock. Use it with `--deployment single` and with the
    /// faults `kill-worker` or `freeze-worker`.
    #[arg(long)]
    flaw: Option<Flaw>,
    /// Excuses no overlap, even where the store is shown to have lost the key.
    #[arg(long)]
    strict: bool,
}

fn main() -> Result<ExitCode> {
    match Command::parse() {
        Command::Run(run) => run.check(),
        Command::Worker(options) => worker::run(options).map(|()| ExitCode::SUCCESS),
    }
}

impl Run {
    fn check(&self) -> Result<ExitCode> {
        let mut reports = Vec::new();
        let mut passed = true;
        for (deployment, result) in self.run_in_parallel()? {
            match result {
                Ok(report) => {
                    eprint!("{report}");
                    passed &= report.violations.is_empty();
                    reports.push(report);
                }
                Err(error) => {
                    eprintln!("{deployment}: {error:#}");
                    passed = false;
                }
            }
        }
        print!("{}", summary(&reports));
        Ok(if passed {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }

    fn run_in_parallel(&self) -> Result<Vec<(Deployment, Result<Report>)>> {
        let program = std::env::current_exe()?;
        let old_programs = match self.old_workers {
            0 => Vec::new(),
            count => {
                eprintln!("building the worker of the first release");
                vec![old_worker::build(&program)?; count]
            }
        };
        let deployments = if self.deployments.is_empty() {
            Deployment::value_variants()
        } else {
            &self.deployments
        };
        let start = |&deployment: &Deployment| {
            let plan = Plan {
                program: program.clone(),
                old_programs: old_programs.clone(),
                deployment,
                seed: self.seed,
                passes: usize::MAX,
                time_limit: Duration::from_secs(self.seconds),
                max_pause: Duration::from_millis(self.pause_ms),
                extra_tasks: self.extra_tasks,
                only_faults: self.faults.clone(),
                flaw: self.flaw,
                strict: self.strict,
            };
            if let Some(fault) = plan.left_out() {
                eprintln!(
                    "{deployment}: {fault:?} is left out, because the first release fails it"
                );
            }
            (deployment, std::thread::spawn(move || plan.run()))
        };
        let rounds: Vec<_> = deployments.iter().map(start).collect();
        let results = rounds.into_iter().map(|(deployment, round)| {
            (
                deployment,
                round
                    .join()
                    .unwrap_or_else(|_| Err(anyhow!("the round panicked"))),
            )
        });
        Ok(results.collect())
    }
}
