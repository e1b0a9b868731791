//! The long run. docs/checker.md describes it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::{Args, Parser, ValueEnum};
use distlock_checker::{Fault, Flaw, Form, Plan, Report, summary, worker};

/// Checks distlock's guarantees under faults, on real servers that it starts.
#[derive(Parser)]
enum Command {
    /// Runs the forms side by side, and fails if any breaks a rule.
    Run(Run),
    #[command(hide = true)]
    Worker(worker::Options),
}

#[derive(Args)]
struct Run {
    /// The forms to run [default: all].
    #[arg(long = "form", value_delimiter = ',')]
    forms: Vec<Form>,
    /// The faults to cause [default: all that a form has].
    #[arg(long = "fault", value_delimiter = ',')]
    faults: Vec<Fault>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// For how long to cause faults.
    #[arg(long, default_value_t = 165)]
    seconds: u64,
    /// The longest that a task rests between two locks.
    #[arg(long, default_value_t = 300)]
    pause_ms: u64,
    /// How many more tasks each worker has, on keys that are seldom contended.
    #[arg(long, default_value_t = 4)]
    crowd: usize,
    /// Tests a broken lock in place of distlock; for `--form single`, with faults of workers.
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
        for (form, result) in self.side_by_side()? {
            match result {
                Ok(report) => {
                    eprint!("{report}");
                    passed &= report.violations.is_empty();
                    reports.push(report);
                }
                Err(error) => {
                    eprintln!("{form}: {error:#}");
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

    fn side_by_side(&self) -> Result<Vec<(Form, Result<Report>)>> {
        let program = std::env::current_exe()?;
        let forms = if self.forms.is_empty() {
            Form::value_variants()
        } else {
            &self.forms
        };
        let start = |&form: &Form| {
            let plan = Plan {
                program: program.clone(),
                form,
                seed: self.seed,
                passes: usize::MAX,
                time_limit: Duration::from_secs(self.seconds),
                pause: Duration::from_millis(self.pause_ms),
                crowd: self.crowd,
                only: self.faults.clone(),
                flaw: self.flaw,
                strict: self.strict,
            };
            (
                form,
                std::thread::spawn(move || plan.run().map(Report::from)),
            )
        };
        let rounds: Vec<_> = forms.iter().map(start).collect();
        let results = rounds.into_iter().map(|(form, round)| {
            (
                form,
                round
                    .join()
                    .unwrap_or_else(|_| Err(anyhow!("the round panicked"))),
            )
        });
        Ok(results.collect())
    }
}
