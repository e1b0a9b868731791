//! An alarm on the clock that a store's leases are measured on.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::task::AbortHandle;

use super::store::Store;
use crate::runtime::clock::{Clock, CompactInstant};
use crate::runtime::timer;
use crate::runtime::timer::Sleeper;
use crate::runtime::timer_heap::Alarm;

/// Dropping it does not cancel the alarm.
pub(crate) enum Timer {
    Keeper(Alarm),
    /// On the caller's runtime, whose clock may be paused.
    Task(AbortHandle),
}

impl Timer {
    pub(crate) fn set(store: &Store, at: CompactInstant, sleeper: Arc<dyn Sleeper>) -> Self {
        let runtime = match store.capabilities.clock {
            Clock::Tokio => Handle::try_current().ok(),
            Clock::Monotonic => None,
        };
        let Some(runtime) = runtime else {
            return Self::Keeper(timer::set(store.background, at, sleeper));
        };
        let sleeper = Arc::downgrade(&sleeper);
        let task = runtime.spawn(async move {
            tokio::time::sleep_until(at.into()).await;
            sleeper.upgrade().into_iter().for_each(Sleeper::wake);
        });
        Self::Task(task.abort_handle())
    }

    pub(crate) fn cancel(self) {
        match self {
            Self::Keeper(alarm) => timer::cancel(alarm),
            Self::Task(task) => task.abort(),
        }
    }
}
