//! One task of a worker. It repeatedly runs a body under a lock, each time with a call that it
//! chooses at random.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use distlock::{Error, Guard, Lease, LockRequest, OnLost};
use fastrand::Rng;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::body::Body;
use super::broken::BrokenLock;
use super::lock::{AnyLocker, ignore_expected};
use super::shared::Shared;
use crate::clock::now;
use crate::newer_api;
use crate::register::Register;
use crate::workload::{Call, Kind};

pub struct Task {
    pub kind: Kind,
    /// The task's index among those of its kind.
    pub number: usize,
    pub shared: Arc<Shared>,
    pub register: Register,
    pub rng: Rng,
}

impl Task {
    pub async fn run(mut self, all_keys: Arc<[String]>) -> Result<()> {
        while !self.shared.stopping.load(Ordering::Relaxed) {
            let keys = self.kind.pick_keys(self.number, &all_keys, &mut self.rng);
            self.lock_once(keys).await?;
            let longest = self.shared.max_pause + self.kind.min_hold() / 4;
            sleep(longest.mul_f64(self.rng.f64())).await;
        }
        Ok(())
    }

    pub fn body(&mut self, call: Call, keys: Vec<String>) -> Body {
        Body {
            kind: self.kind,
            call,
            keys,
            requested: now(),
            shared: self.shared.clone(),
            register: self.register.clone(),
            rng: self.rng.fork(),
        }
    }

    async fn lock_once(&mut self, keys: Vec<String>) -> Result<()> {
        let shared = self.shared.clone();
        let mut body = self.body(Call::Guard, keys);
        let request = match &shared.locker {
            AnyLocker::Real(locker) => self.kind.request(locker, &body.keys),
            AnyLocker::Broken(lock) => return self.with_broken_lock(lock, body).await,
        };
        body.call = Call::pick(&mut self.rng);
        self.call(request, body).await
    }

    /// Runs the body under the lock, with the call that the body names.
    pub async fn call(&mut self, request: LockRequest, body: Body) -> Result<()> {
        // A body goes on after a loss, so that it makes the late write that fencing has to stop.
        let request = request.on_lost(OnLost::Finish);
        match body.call {
            Call::Guard => self.with_guard(request, body).await,
            Call::Run => run(request, body).await,
            Call::Detached => self.detached(request, body).await,
            Call::Kept => {
                self.with_guard(request.run(async |it| newer_api::keep(&it)), body)
                    .await
            }
            Call::Blocking => blocking(request, body).await,
        }
    }

    /// One call in 32 is cancelled at an arbitrary point, as a caller's timeout would do.
    fn cancel_after(&mut self) -> Duration {
        match self.rng.u8(..32) {
            0 => Duration::from_micros(self.rng.u64(..5000)),
            _ => Duration::MAX,
        }
    }

    async fn with_guard(
        &mut self,
        acquire: impl IntoFuture<Output = Result<Guard, Error>>,
        body: Body,
    ) -> Result<()> {
        let acquired = timeout(self.cancel_after(), acquire).await;
        let Some(guard) = acquired.map_or(Ok(None), ignore_expected)? else {
            return Ok(());
        };
        body.run(&*guard).await?;
        match self.rng.u8(..8) {
            0 => drop(guard),
            _ => drop(ignore_expected(guard.release().await)?),
        }
        Ok(())
    }

    /// Half of the callers are dropped as soon as their body has begun.
    async fn detached(&mut self, request: LockRequest, body: Body) -> Result<()> {
        let (on_start, mut started) = oneshot::channel();
        let run_body = async move |lease: Lease| {
            let (on_end, ended) = oneshot::channel();
            let _ = on_start.send(ended);
            let _ = on_end.send(body.run(&lease).await);
        };
        let call = newer_api::run_detached(request, run_body);
        let mut ended = None;
        tokio::select! {
            Ok(receiver) = &mut started, if self.rng.bool() => ended = Some(receiver),
            outcome = timeout(self.cancel_after(), call) => {
                outcome.map_or(Ok(None), ignore_expected)?;
            }
        }
        if !started.is_terminated() {
            ended = started.await.ok();
        }
        match ended {
            Some(ended) => ended.await.context("a detached body was cut short")?,
            None => Ok(()),
        }
    }

    async fn with_broken_lock(&mut self, lock: &BrokenLock, body: Body) -> Result<()> {
        let Some(guard) = lock.acquire(&body.keys[0], self.kind.wait()).await? else {
            return Ok(());
        };
        body.run(&guard).await?;
        guard.release().await
    }
}

async fn run(request: LockRequest, body: Body) -> Result<()> {
    // After a loss the call returns an error in place of the body's result.
    let mut result = Ok(());
    let outcome = &mut result;
    let call = request.run(async move |lease| *outcome = body.run(&lease).await);
    ignore_expected(call.await)?;
    result
}

async fn blocking(request: LockRequest, body: Body) -> Result<()> {
    let runtime = Handle::current();
    let call = move || newer_api::run_blocking(request, |lease| runtime.block_on(body.run(&lease)));
    ignore_expected(spawn_blocking(call).await?)?.unwrap_or(Ok(()))
}
