//! Records the metrics of a call, with the `metrics` feature.
//!
//! Each series is labelled with the key's template and not the key, so their number is bounded.

use std::time::Instant;

use metrics::{Gauge, counter, gauge, histogram};

use crate::types::error::ErrorKind;

/// Measures a call until it has the lock or gives up. It records when it is dropped, so a cancelled
/// call is counted too.
pub(super) struct WaitMetrics {
    template: &'static str,
    since: Instant,
    outcome: &'static str,
    /// The gauge that was incremented, for the same reason as in [`HoldMetrics`].
    waiting: Gauge,
}

impl WaitMetrics {
    pub(super) fn begin(template: &'static str) -> Self {
        let waiting = gauge!("distlock_waiting", "template" => template);
        waiting.increment(1);
        Self {
            template,
            since: Instant::now(),
            outcome: "cancelled",
            waiting,
        }
    }

    pub(super) fn fail(mut self, kind: ErrorKind) {
        self.outcome = kind.label();
    }

    pub(super) fn succeed(mut self) -> HoldMetrics {
        self.outcome = "acquired";
        let held = gauge!("distlock_held", "template" => self.template);
        held.increment(1);
        HoldMetrics {
            template: self.template,
            since: Instant::now(),
            held,
        }
    }
}

impl Drop for WaitMetrics {
    fn drop(&mut self) {
        self.waiting.decrement(1);
        count_call(self.template, self.outcome);
        histogram!("distlock_wait_seconds", "template" => self.template)
            .record(self.since.elapsed());
    }
}

pub(super) fn count_call(template: &'static str, outcome: &'static str) {
    let labels = [("template", template), ("outcome", outcome)];
    counter!("distlock_calls_total", &labels).increment(1);
}

/// Counts a body that was dropped at an await, because its caller was.
pub(super) fn count_cancelled_body(template: &'static str) {
    counter!("distlock_cancelled_bodies_total", "template" => template).increment(1);
}

/// Measures a call from its grant to its release.
pub(super) struct HoldMetrics {
    pub(super) template: &'static str,
    since: Instant,
    /// The gauge that was incremented. Looking it up again could find that of a recorder which was
    /// installed meanwhile, and make it negative.
    held: Gauge,
}

impl HoldMetrics {
    pub(super) fn end(self, was_lost: bool) {
        counter!("distlock_lost_total", "template" => self.template).increment(was_lost.into());
    }
}

impl Drop for HoldMetrics {
    fn drop(&mut self) {
        self.held.decrement(1);
        histogram!("distlock_hold_seconds", "template" => self.template)
            .record(self.since.elapsed());
    }
}
