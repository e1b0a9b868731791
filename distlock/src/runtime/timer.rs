//! The alarm clock of every lease, on the library's thread.
//!
//! Setting an alarm wakes the thread only if it is earlier than the one that the thread sleeps
//! for, and cancelling one never does. So a stream of short locks costs it a wake-up for each
//! renewal period, not for each lock.

use std::sync::{Arc, Once};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::clock::{Clock, CompactInstant};
use super::timer_heap::{Alarm, Schedule};

pub(crate) trait Sleeper: Send + Sync {
    fn wake(self: Arc<Self>);
}

struct Agenda {
    alarms: Schedule<Arc<dyn Sleeper>>,
    /// When the thread will look next; `None` if only when told.
    next_look: Option<CompactInstant>,
}

static AGENDA: Mutex<Agenda> = Mutex::new(Agenda {
    alarms: Schedule::new(),
    next_look: None,
});
static EARLIER: Notify = Notify::const_new();

/// How many alarms ring before the thread attends to its connections again. With more than a
/// connection answers in one turn, renewals would pile up.
const ROUND: usize = 32;

pub(crate) fn set(background: &Handle, at: CompactInstant, sleeper: Arc<dyn Sleeper>) -> Alarm {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| drop(background.spawn(keep())));

    let mut agenda = AGENDA.lock();
    let alarm = agenda.alarms.set(at, sleeper);
    if agenda.next_look.is_none_or(|look| at < look) {
        agenda.next_look = Some(at);
        EARLIER.notify_one();
    }
    alarm
}

pub(crate) fn cancel(alarm: Alarm) {
    let sleeper = AGENDA.lock().alarms.cancel(alarm);
    drop(sleeper);
}

async fn keep() {
    loop {
        let next_look = AGENDA.lock().next_look;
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
    let mut agenda = AGENDA.lock();
    let due = std::iter::from_fn(|| agenda.alarms.take_due(now));
    let due: Vec<_> = due.take(ROUND).collect();
    agenda.next_look = agenda.alarms.next();
    agenda.alarms.shrink();
    due
}
