//! The settings of a round, and the order of its steps.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use distlock_test_support::{Flavor, RedisServer};
use fastrand::Rng;

use crate::check::{Violation, exclusion, fencing};
use crate::fault::Fault;
use crate::register;
use crate::report::Report;
use crate::round::Round;
use crate::store::{Deployment, Store};
use crate::worker::{self, Flaw};
use crate::worker_pool::{WorkerConfig, WorkerPool};
use crate::workload::{Kind, WORKERS};

/// The settings of one round.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The checker's binary, which is also the program that the workers run.
    pub program: PathBuf,
    /// The program of each worker that runs the first release, from [`old_worker`](crate::old_worker).
    /// They are left out on a deployment that the release does not support.
    pub old_programs: Vec<PathBuf>,
    pub deployment: Deployment,
    /// Fixes the order of the faults, their victims and their durations. The operating system still
    /// decides how the workers interleave.
    pub seed: u64,
    /// The least number of passes. A pass injects every fault once, in a newly shuffled order.
    pub passes: usize,
    /// No fault begins after this long, even if a pass is unfinished.
    pub time_limit: Duration,
    /// The longest that a task pauses between two locks.
    pub max_pause: Duration,
    /// The number of [`Kind::Bulk`] tasks in each worker.
    pub extra_tasks: usize,
    /// Restricts the round to these faults. If it is empty, all of the deployment's are injected.
    pub only_faults: Vec<Fault>,
    /// Tests a lock with this flaw in place of distlock.
    pub flaw: Option<Flaw>,
    /// Excuses no overlap, even where the store is shown to have lost the key.
    pub strict: bool,
}

impl Plan {
    /// Runs the round. A broken rule is listed in the report, and an error means that the round
    /// could not be completed.
    pub fn run(&self) -> Result<Report> {
        self.run_until(|_| true)
    }

    /// Like [`run`](Self::run), but after the planned passes it keeps injecting faults until
    /// `is_enough` accepts the report so far, or until the time limit.
    pub fn run_until(&self, is_enough: impl Fn(&Report) -> bool) -> Result<Report> {
        ensure!(
            self.old_programs.len() <= WORKERS,
            "a round has only {WORKERS} workers"
        );
        let store = self.deployment.start();
        let register = RedisServer::start();
        let journals = tempfile::Builder::new()
            .prefix("distlock-history-")
            .tempdir()?;
        let kinds = self.kinds(&*store)?;
        let faults = self.faults(&*store)?;
        let config = WorkerConfig {
            program: self.program.clone(),
            old_programs: self.old_programs().to_vec(),
            urls: (0..WORKERS).map(|worker| store.url(worker)).collect(),
            register_url: register.url(),
            journal_directory: journals.path().to_owned(),
            kinds: kinds.clone(),
            flaw: self.flaw,
            max_pause: self.max_pause,
            extra_tasks: self.extra_tasks.min(self.deployment.max_extra_tasks()),
        };
        let mut rng = Rng::with_seed(self.seed);
        let mut round = Round::new(WorkerPool::start(config, rng.fork())?, store, kinds, faults);

        if let Err(error) = round.wait_for_start() {
            let kept = journals.keep();
            return Err(error).context(format!("before any fault; see {}", kept.display()));
        }
        self.inject_faults(&mut round, rng, is_enough)?;
        let at_shutdown = round.shut_down()?;

        let mut report = self.check(&round);
        report.violations.extend(at_shutdown);
        let counters = register::counters(&register);
        report
            .violations
            .extend(fencing::check_updates(round.history(), &counters));

        // A flawed lock and a strict round are expected to break the rules.
        if !report.violations.is_empty() && self.flaw.is_none() && !self.strict {
            let directory = journals.keep();
            write_fault_log(&directory, &round)?;
            report.journals = Some(directory);
        }
        Ok(report)
    }

    fn old_programs(&self) -> &[PathBuf] {
        match self.deployment.is_in_first_release() {
            true => &self.old_programs,
            false => &[],
        }
    }

    /// The kinds of lock that the workers will acquire.
    fn kinds(&self, store: &dyn Store) -> Result<Vec<Kind>> {
        if self.flaw.is_some() {
            return Ok(vec![Kind::Contended, Kind::LongHeld]);
        }
        let mut kinds = Flavor::CurrentThread.runtime().block_on(async {
            anyhow::Ok(Kind::supported_by(&worker::connect(&store.url(0), true).await?).await)
        })?;
        kinds.retain(|&kind| self.extra_tasks > 0 || kind != Kind::Bulk);
        Ok(kinds)
    }

    /// The fault that is injected only on request, because the first release is known to fail it.
    ///
    /// With `layout=redisson` that release follows each `SUBSCRIBE` with a `PING`. A server that is loading
    /// refuses only the `PING`, and the release then gives every later reply to the wrong request.
    pub fn left_out(&self) -> Option<Fault> {
        let is_affected = self.deployment == Deployment::Redisson && !self.old_programs.is_empty();
        (is_affected && self.only_faults.is_empty()).then_some(Fault::SlowLoad)
    }

    /// The faults of one pass.
    fn faults(&self, store: &dyn Store) -> Result<Vec<Fault>> {
        let mut faults = [Fault::WORKER_FAULTS.to_vec(), store.faults()].concat();
        let can_stop_polling = self.flaw.is_none() && self.old_programs().len() < WORKERS;
        faults.retain(|&fault| can_stop_polling || fault != Fault::StopPolling);
        faults.retain(|&fault| self.left_out() != Some(fault));
        faults.retain(|fault| self.only_faults.is_empty() || self.only_faults.contains(fault));
        ensure!(
            !faults.is_empty(),
            "{} has none of those faults",
            self.deployment
        );
        Ok(faults)
    }

    /// Stops early if the workers do not recover from a fault.
    fn inject_faults(
        &self,
        round: &mut Round,
        mut rng: Rng,
        is_enough: impl Fn(&Report) -> bool,
    ) -> Result<()> {
        let start = Instant::now();
        let mut faults = round.planned_faults.clone();
        for pass in 0.. {
            rng.shuffle(&mut faults);
            for &fault in &faults {
                let is_done = pass >= self.passes && is_enough(&self.check(round));
                if is_done || start.elapsed() > self.time_limit {
                    return Ok(());
                }
                if round.inject(fault, rng.fork())?.recovery.is_err() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Checks the rules that can be checked while the workers are still running.
    fn check(&self, round: &Round) -> Report {
        let history = round.history();
        let key_losses = if self.strict {
            &[][..]
        } else {
            &round.key_losses
        };
        let mut overlaps = exclusion::check(history, key_losses, &round.faults);
        let mut violations: Vec<Violation> = round.failed_recoveries().collect();
        violations.append(&mut overlaps.violations);
        violations.extend(fencing::check_order(history));
        Report::new(self.deployment, round, overlaps, violations)
    }
}

/// Writes each fault and each lost key to a file beside the journals, with times on their clock.
fn write_fault_log(directory: &Path, round: &Round) -> Result<()> {
    let faults = round.faults.iter().map(|fault| format!("{fault:?}\n"));
    let losses = round.key_losses.iter().map(|loss| format!("{loss:?}\n"));
    let text: String = faults.chain(losses).collect();
    Ok(std::fs::write(directory.join("faults"), text)?)
}
