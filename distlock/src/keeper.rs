//! The alarm clock of every lease, on the library's thread.
//!
//! Setting an alarm wakes the thread only if it is earlier than the one that the thread sleeps
//! for, and cancelling one never does. So a stream of short locks costs it a wake-up for each
//! renewal period, not for each lock.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use crate::clock::{Clock, Moment};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

pub(crate) trait Sleeper: Send + Sync {
    fn wake(self: Arc<Self>);
}

/// Names an alarm, to cancel it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Alarm(Moment, u64);

struct Schedule {
    alarms: BTreeMap<Alarm, Arc<dyn Sleeper>>,
    serial: u64,
    /// When the thread will look next; `None` if only when told.
    next_look: Option<Moment>,
}

static SCHEDULE: Mutex<Schedule> = Mutex::new(Schedule {
    alarms: BTreeMap::new(),
    serial: 0,
    next_look: None,
});
static EARLIER: Notify = Notify::const_new();

/// How many alarms ring before the thread attends to its connections again.
const ROUND: usize = 32;

pub(crate) fn set(background: &Handle, at: Moment, sleeper: Arc<dyn Sleeper>) -> Alarm {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| drop(background.spawn(keep())));

    let mut schedule = SCHEDULE.lock();
    schedule.serial += 1;
    let alarm = Alarm(at, schedule.serial);
    schedule.alarms.insert(alarm, sleeper);
    if schedule.next_look.is_none_or(|look| at < look) {
        schedule.next_look = Some(at);
        EARLIER.notify_one();
    }
    alarm
}

pub(crate) fn cancel(alarm: Alarm) {
    let sleeper = SCHEDULE.lock().alarms.remove(&alarm);
    drop(sleeper);
}

async fn keep() {
    loop {
        let next_look = SCHEDULE.lock().next_look;
        let Some(look) = next_look else {
            EARLIER.notified().await;
            continue;
        };
        if look > Clock::Monotonic.now() {
            let _ = tokio::time::timeout_at(look.into(), EARLIER.notified()).await;
            continue;
        }
        take_due().into_iter().for_each(Sleeper::wake);
        tokio::task::yield_now().await;
    }
}

fn take_due() -> Vec<Arc<dyn Sleeper>> {
    let now = Clock::Monotonic.now();
    let mut due = Vec::new();
    let mut schedule = SCHEDULE.lock();
    while let Some(first) = schedule.alarms.first_entry()
        && first.key().0 <= now
        && due.len() < ROUND
    {
        due.push(first.remove());
    }
    schedule.next_look = schedule.alarms.keys().next().map(|alarm| alarm.0);
    due
}
