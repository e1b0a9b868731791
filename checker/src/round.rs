//! A running round: a store, its workers, and the faults injected so far.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Error, Result};
use fastrand::Rng;

use crate::check::{Rule, Violation, progress};
use crate::clock::now;
use crate::fault::{Fault, FaultRecord, random_duration};
use crate::history::{History, KeyLoss, ProcessId};
use crate::store::{Injection, Store};
use crate::worker_pool::{Variant, Waited, WorkerPool};
use crate::workload::{Kind, TTL, UNPOLLED_WAIT, WORKERS};

/// The time limit for the first grants. A Java server that has just started is slow for a while.
const START_LIMIT: Duration = Duration::from_secs(45);

pub struct Round {
    // Fields are dropped in order, so this stops the workers before their servers.
    pool: WorkerPool,
    store: Box<dyn Store>,
    /// The keys that must all be held again after each fault.
    watched_keys: Vec<String>,
    pub kinds: Vec<Kind>,
    /// The faults of one pass.
    pub planned_faults: Vec<Fault>,
    pub faults: Vec<FaultRecord>,
    pub key_losses: Vec<KeyLoss>,
}

impl Round {
    pub fn new(
        pool: WorkerPool,
        store: Box<dyn Store>,
        kinds: Vec<Kind>,
        planned_faults: Vec<Fault>,
    ) -> Self {
        // Bulk tasks pick among thousands of keys at random, so it is only chance when one of those
        // is not held for a while. If one is stuck, the check for leftover keys finds it.
        let watched = kinds.iter().filter(|&&kind| kind != Kind::Bulk);
        let keys: BTreeSet<_> = watched.flat_map(|kind| kind.keys()).collect();
        Self {
            pool,
            store,
            watched_keys: keys.into_iter().collect(),
            kinds,
            planned_faults,
            faults: Vec::new(),
            key_losses: Vec::new(),
        }
    }

    pub fn history(&self) -> &History {
        &self.pool.history
    }

    /// The variant of every process started so far, indexed by [`ProcessId`].
    pub fn variants(&self) -> &[Variant] {
        &self.pool.variants
    }

    /// Waits until the workers are acquiring locks and the store is seen to have some. Without the
    /// second step, the check for leftover keys would also pass if it looked in the wrong place.
    pub fn wait_for_start(&mut self) -> Result<()> {
        self.wait_for_progress(START_LIMIT, None)?
            .result
            .map_err(Error::msg)?;
        let visible = self.pool.wait_for(START_LIMIT, |_, _| {
            if self.store.leftovers().is_empty() {
                return Err("the check for leftover keys sees none of the held locks".to_owned());
            }
            Ok(())
        })?;
        visible.result.map(drop).map_err(Error::msg)
    }

    /// Injects one fault, ends it, and waits for the workers to make progress again.
    pub fn inject(&mut self, fault: Fault, mut rng: Rng) -> Result<&FaultRecord> {
        // Without this, every fault would begin just after the grant that ended the last recovery.
        sleep(TTL.mul_f64(0.2 * rng.f64()));
        let index = match fault {
            // The first release does not promise that a waiter which is not polled blocks nobody.
            Fault::StopPolling => rng.usize(..self.pool.current_workers()),
            _ => rng.usize(..WORKERS),
        };
        let worker = &self.pool.workers[index];
        let victim = fault.has_one_victim().then_some(worker.id);
        let began = now();
        let mut losses = Vec::new();
        match fault {
            Fault::KillWorker => self.pool.kill_and_replace(index)?,
            Fault::FreezeWorker => {
                worker.process.freeze();
                sleep(random_duration(&mut rng) + TTL / 2);
                worker.process.thaw();
            }
            Fault::StopPolling => {
                self.pool.stop_polling(index)?;
                sleep(UNPOLLED_WAIT);
            }
            _ => {
                let injection = Injection {
                    fault,
                    worker: index,
                    process_ids: self.pool.process_ids(),
                    pids: self.pool.pids.clone(),
                };
                losses = self.store.inject(&injection, &mut rng);
            }
        }
        let ended = now();
        let unpolled = victim.filter(|_| fault == Fault::StopPolling);
        let recovery = self.wait_for_progress(progress::LIMIT, unpolled)?;
        if let Some(latest) = losses.iter().map(|loss| loss.latest).max() {
            // A loss excuses overlaps for one `ttl`. That period must end before the next fault.
            sleep((latest + TTL).saturating_sub(now()));
        }
        for loss in &mut losses {
            loss.slowdown = recovery.slowdown;
        }
        self.key_losses.append(&mut losses);
        self.faults.push(FaultRecord {
            fault,
            victim,
            began,
            ended,
            recovery: recovery.result,
        });
        Ok(&self.faults[self.faults.len() - 1])
    }

    /// Waits until every worker has a new grant and every watched key has been held. The process
    /// `unpolled`, which has waiters that it no longer polls, must also acquire each contended key.
    fn wait_for_progress(
        &mut self,
        limit: Duration,
        unpolled: Option<ProcessId>,
    ) -> Result<Waited> {
        let since = now();
        self.pool.wait_for(limit, |history, ids| {
            progress::resumed(history, ids, &self.watched_keys, since)?;
            unpolled.map_or(Ok(()), |id| {
                progress::acquired_each(history, id, &Kind::Contended.keys(), since)
            })
        })
    }

    /// A violation for each fault after which the workers made no progress.
    pub fn failed_recoveries(&self) -> impl Iterator<Item = Violation> {
        self.faults.iter().filter_map(|fault| {
            let missing = fault.recovery.as_ref().err()?;
            let detail = format!("{missing} within {:?} of {fault:?}", progress::LIMIT);
            Some(Rule::Progress.violation(detail))
        })
    }

    /// Stops the workers' tasks, and checks that they finish and leave nothing in the store.
    pub fn shut_down(&mut self) -> Result<Option<Violation>> {
        self.pool.request_stop()?;
        let idle = self.pool.wait_for(progress::LIMIT, |history, ids| {
            let busy = ids.iter().find(|id| !history.idle.contains(id));
            busy.map_or(Ok(()), |id| Err(format!("process {id} never finished")))
        })?;
        if let Err(missing) = idle.result {
            return Ok(Some(Rule::Progress.violation(missing)));
        }
        if let Some((id, key)) = self.history().blocked.first() {
            let detail = format!("process {id} could not acquire {key} behind its unpolled waiter");
            return Ok(Some(Rule::Progress.violation(detail)));
        }
        let empty =
            self.pool
                .wait_for(progress::LIMIT, |_, _| match &self.store.leftovers()[..] {
                    [] => Ok(()),
                    leftovers => Err(leftovers.join(", ")),
                })?;
        Ok(empty
            .result
            .err()
            .map(|keys| Rule::NoLeftovers.violation(keys)))
    }
}
