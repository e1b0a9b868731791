//! One round: start a store and its workers, go through the schedule, and check the history.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use distlock::Locker;
use distlock_test_support::{Flavor, RedisServer};
use fastrand::Rng;

use crate::check::progress::{self, BOUND};
use crate::check::{Rule, Violation, exclusion, fencing};
use crate::clock::now;
use crate::crew::{Crew, Orders};
use crate::fault::{self, Episode, Fault};
use crate::history::{History, ProcessId};
use crate::register;
use crate::store::{Form, Store, Target};
use crate::worker::Flaw;
use crate::workload::{Kind, TTL, UNPOLLED_WAIT, WORKERS};

/// For the first grants. A Java server that has just started is slow for a while.
const START_BOUND: Duration = Duration::from_secs(45);

/// The seed fixes the order of the faults, their victims and their lengths; not the interleaving.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The checker's binary, which is also the worker.
    pub program: PathBuf,
    pub form: Form,
    pub seed: u64,
    /// Each pass has every fault once, in a new order.
    pub passes: usize,
    /// No fault begins after this long.
    pub time_limit: Duration,
    /// The longest that a task rests between two locks.
    pub pause: Duration,
    /// How many tasks of [`Kind::Crowd`] each worker has.
    pub crowd: usize,
    /// If not empty, no other faults.
    pub only: Vec<Fault>,
    /// Tests a broken lock in place of distlock.
    pub flaw: Option<Flaw>,
    /// Excuses no overlap, even where the store is shown to have lost the key.
    pub strict: bool,
}

pub struct Outcome {
    pub(crate) form: Form,
    pub(crate) kinds: Vec<Kind>,
    pub(crate) history: History,
    pub(crate) episodes: Vec<Episode>,
    pub(crate) overlaps: exclusion::Findings,
    pub(crate) violations: Vec<Violation>,
    /// Kept only if a rule was broken.
    pub(crate) journals: Option<PathBuf>,
}

struct Round {
    // First, so that the workers are gone before their servers.
    crew: Crew,
    store: Box<dyn Store>,
    keys: Vec<String>,
}

impl Plan {
    pub fn run(&self) -> Result<Outcome> {
        let store = self.form.start();
        let register = RedisServer::start();
        let journals = tempfile::Builder::new()
            .prefix("distlock-history-")
            .tempdir()?;
        let mut kinds = self.kinds(&store.url(0))?;
        kinds.retain(|&kind| self.crowd > 0 || kind != Kind::Crowd);
        // Waiting for each of the crowd's keys would time the dice; a stuck one shows at the end.
        let watched = kinds.iter().filter(|&&kind| kind != Kind::Crowd);
        let keys: BTreeSet<_> = watched.flat_map(|kind| kind.keys()).collect();
        let orders = Orders {
            program: self.program.clone(),
            urls: (0..WORKERS).map(|place| store.url(place)).collect(),
            register: register.url(),
            journals: journals.path().to_owned(),
            kinds: kinds.clone(),
            flaw: self.flaw,
            pause: self.pause,
            crowd: self.crowd.min(self.form.largest_crowd()),
        };
        let mut rng = Rng::with_seed(self.seed);
        let crew = Crew::start(orders, rng.fork())?;
        let mut round = Round {
            crew,
            store,
            keys: keys.into_iter().collect(),
        };

        if let Err(missing) = round.await_work(START_BOUND, None)? {
            let kept = journals.keep();
            bail!("before any fault, {missing}; see {}", kept.display());
        }
        let episodes = self.go_through_faults(&mut round, rng)?;
        let mut violations: Vec<_> = episodes.iter().filter_map(stall).collect();
        violations.extend(round.wind_down()?);

        let mut history = std::mem::take(&mut round.crew.history);
        if self.strict {
            history.key_losses.clear();
        }
        let mut overlaps = exclusion::check(&history, &episodes);
        violations.append(&mut overlaps.violations);
        violations.extend(fencing::check_order(&history));
        violations.extend(fencing::check_updates(
            &history,
            &register::contents(&register),
        ));
        // A broken lock is expected to fail.
        let is_news = !violations.is_empty() && self.flaw.is_none() && !self.strict;
        let journals = is_news.then(|| journals.keep());
        if let Some(directory) = &journals {
            record_faults(directory, &episodes, &history)?;
        }
        Ok(Outcome {
            form: self.form,
            kinds,
            history,
            episodes,
            overlaps,
            violations,
            journals,
        })
    }

    fn kinds(&self, url: &str) -> Result<Vec<Kind>> {
        if self.flaw.is_some() {
            return Ok(vec![Kind::Hot, Kind::Long]);
        }
        let probe = async { Ok(Kind::supported_by(&Locker::connect(url).await?).await) };
        Flavor::CurrentThread.runtime().block_on(probe)
    }

    fn go_through_faults(&self, round: &mut Round, mut rng: Rng) -> Result<Vec<Episode>> {
        let mut faults = [Fault::OF_WORKERS.to_vec(), round.store.faults()].concat();
        faults.retain(|&fault| self.flaw.is_none() || fault != Fault::StopPolling);
        faults.retain(|fault| self.only.is_empty() || self.only.contains(fault));
        anyhow::ensure!(!faults.is_empty(), "{} has none of those faults", self.form);
        let start = Instant::now();
        let mut episodes = Vec::new();
        for _ in 0..self.passes {
            rng.shuffle(&mut faults);
            for &fault in &faults {
                if start.elapsed() > self.time_limit {
                    return Ok(episodes);
                }
                let episode = round.suffer(fault, rng.fork())?;
                let is_stuck = episode.recovery.is_err();
                episodes.push(episode);
                if is_stuck {
                    return Ok(episodes);
                }
            }
        }
        Ok(episodes)
    }
}

impl Round {
    fn suffer(&mut self, fault: Fault, mut rng: Rng) -> Result<Episode> {
        sleep(TTL.mul_f64(0.1 + 0.3 * rng.f64()));
        let place = rng.usize(..WORKERS);
        let worker = &self.crew.workers[place];
        let victim = fault.has_one_victim().then_some(worker.id);
        let began = now();
        let mut losses = Vec::new();
        match fault {
            Fault::KillWorker => self.crew.kill_and_replace(place)?,
            Fault::FreezeWorker => {
                worker.process.freeze();
                sleep(fault::span(&mut rng) + TTL / 2);
                worker.process.thaw();
            }
            Fault::StopPolling => {
                self.crew.stop_polling(place)?;
                sleep(UNPOLLED_WAIT);
            }
            _ => {
                let target = Target {
                    fault,
                    place,
                    workers: self.crew.workers.iter().map(|worker| worker.id).collect(),
                    pids: self.crew.pids.clone(),
                };
                losses = self.store.suffer(&target, &mut rng);
            }
        }
        let ended = now();
        let recovery = self.await_work(BOUND, victim.filter(|_| fault == Fault::StopPolling))?;
        if let Some(last) = losses.iter().map(|loss| loss.by).max() {
            // So that the excuse does not reach into the next fault.
            sleep((last + TTL).saturating_sub(now()));
        }
        self.crew.history.key_losses.append(&mut losses);
        Ok(Episode {
            fault,
            victim,
            began,
            ended,
            recovery,
        })
    }

    /// A process with waiters that it does not poll must also get past them, on the hot keys.
    fn await_work(
        &mut self,
        limit: Duration,
        unpolled: Option<ProcessId>,
    ) -> Result<Result<Duration, String>> {
        let since = now();
        self.crew.watch(limit, |history, ids| {
            progress::resumed(history, ids, &self.keys, since)?;
            unpolled.map_or(Ok(()), |id| {
                progress::served(history, id, &Kind::Hot.keys(), since)
            })
        })
    }

    fn wind_down(&mut self) -> Result<Option<Violation>> {
        self.crew.ask_to_stop()?;
        let idle = self.crew.watch(BOUND, |history, ids| {
            let busy = ids.iter().find(|id| !history.idle.contains(id));
            busy.map_or(Ok(()), |id| Err(format!("process {id} never finished")))
        })?;
        if let Err(missing) = idle {
            return Ok(Some(Rule::Progress.broken(missing)));
        }
        if let Some((id, key)) = self.crew.history.blocked.first() {
            let detail = format!("process {id} could not take {key} behind its unpolled waiter");
            return Ok(Some(Rule::Progress.broken(detail)));
        }
        let empty = self.crew.watch(BOUND, |_, _| {
            let leftovers = self.store.leftovers();
            leftovers
                .is_empty()
                .then_some(())
                .ok_or_else(|| leftovers.join(", "))
        })?;
        Ok(empty
            .err()
            .map(|leftovers| Rule::NothingLeft.broken(leftovers)))
    }
}

/// Beside the workers' journals, and on the same clock.
fn record_faults(directory: &Path, episodes: &[Episode], history: &History) -> Result<()> {
    let episodes = episodes.iter().map(|episode| format!("{episode:?}\n"));
    let losses = history.key_losses.iter().map(|loss| format!("{loss:?}\n"));
    let text: String = episodes.chain(losses).collect();
    Ok(std::fs::write(directory.join("faults"), text)?)
}

fn stall(episode: &Episode) -> Option<Violation> {
    let missing = episode.recovery.as_ref().err()?;
    Some(Rule::Progress.broken(format!("{missing} within {BOUND:?} of {episode:?}")))
}
