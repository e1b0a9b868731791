//! A task that calls for one key in bursts, with nothing between one call's return and the next call.
//!
//! distlock may keep the grant for such a caller while other processes wait. The bursts of all
//! workers begin at the same readings of the clock, so that they compete although they are brief.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Result, bail};
use distlock::{LockRequest, Locker};
use tokio::time::sleep;

use super::body::Body;
use super::lock::AnyLocker;
use super::task::Task;
use crate::clock::{next_multiple, now};
use crate::workload::{BURST_CALLS, Call};

/// The time from one burst to the next is this, plus the longest pause of the other tasks.
const SHORTEST_PERIOD: Duration = Duration::from_millis(50);

/// A burst ends after this long, so that the task can stop soon even if each call has to wait.
const LONGEST_BURST: Duration = Duration::from_millis(400);

pub async fn run(mut task: Task, keys: Arc<[String]>) -> Result<()> {
    let shared = task.shared.clone();
    let AnyLocker::Real(locker) = &shared.locker else {
        bail!("a broken lock has no bursts");
    };
    let period = SHORTEST_PERIOD + shared.max_pause;
    while !shared.stopping.load(Ordering::Relaxed) {
        let calls = prepare(&mut task, locker, &keys);
        let abandoned = (task.rng.u8(..4) == 0).then(|| task.kind.request(locker, &keys));
        sleep(next_multiple(period).saturating_sub(now())).await;
        call_each(&mut task, calls).await?;
        if let Some(request) = abandoned {
            poll_once(request).await;
        }
    }
    Ok(())
}

/// Builds the requests and bodies of one burst beforehand, so that this takes no time between calls.
fn prepare(task: &mut Task, locker: &Locker, keys: &[String]) -> Vec<(LockRequest, Body)> {
    let call = if task.rng.u8(..4) == 0 {
        Call::Guard
    } else {
        Call::Run
    };
    let count = task.rng.usize(BURST_CALLS);
    let prepare_one = |_| {
        (
            task.kind.request(locker, keys),
            task.body(call, keys.to_vec()),
        )
    };
    (0..count).map(prepare_one).collect()
}

async fn call_each(task: &mut Task, calls: Vec<(LockRequest, Body)>) -> Result<()> {
    let end = now() + LONGEST_BURST;
    for (request, mut body) in calls {
        body.requested = now();
        task.call(request, body).await?;
        if now() > end {
            break;
        }
    }
    Ok(())
}

/// Begins one more call and drops it, with the lock if it got that at once.
async fn poll_once(request: LockRequest) {
    let mut acquire = pin!(request.into_future());
    poll_fn(|cx| Poll::Ready(acquire.as_mut().poll(cx).is_ready())).await;
}
