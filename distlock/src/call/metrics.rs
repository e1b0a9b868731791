//! The `metrics` feature. Series are labelled by the key's template, so that their number is bounded.

use std::time::Instant;

use metrics::{Gauge, counter, gauge, histogram};

use crate::types::error::ErrorKind;

/// One call, from its request until it has the lock or gives up.
pub(crate) struct Waiting {
    template: &'static str,
    since: Instant,
    outcome: &'static str,
}

impl Waiting {
    pub(crate) fn begin(template: &'static str) -> Self {
        Self {
            template,
            since: Instant::now(),
            outcome: "cancelled",
        }
    }

    pub(crate) fn fail(mut self, kind: ErrorKind) {
        self.outcome = kind.label();
    }

    pub(crate) fn succeed(mut self) -> Holding {
        self.outcome = "acquired";
        let held = gauge!("distlock_held", "template" => self.template);
        held.increment(1);
        Holding {
            template: self.template,
            since: Instant::now(),
            held,
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let labels = [("template", self.template), ("outcome", self.outcome)];
        counter!("distlock_calls_total", &labels).increment(1);
        histogram!("distlock_wait_seconds", "template" => self.template)
            .record(self.since.elapsed());
    }
}

/// One call, from its grant to its release.
pub(crate) struct Holding {
    template: &'static str,
    since: Instant,
    /// Kept, so that a recorder that is installed meanwhile never sees a negative count.
    held: Gauge,
}

impl Holding {
    pub(crate) fn end(self, was_lost: bool) {
        counter!("distlock_lost_total", "template" => self.template).increment(was_lost.into());
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.held.decrement(1);
        histogram!("distlock_hold_seconds", "template" => self.template)
            .record(self.since.elapsed());
    }
}
