//! What was measured.

use super::contender::Contender;
use super::workload::Workload;
use crate::stats::median;

/// One round. Commands, round trips and CPU are per lock, and include the body's.
pub struct Sample {
    pub throughput: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub worst_ms: f64,
    pub commands: f64,
    pub round_trips: f64,
    pub server_cpu_micros: f64,
    pub client_cpu_micros: f64,
}

/// One contender on one workload.
pub struct Entry {
    pub contender: Contender,
    /// The program whose absence keeps it from running.
    pub missing_tool: Option<&'static str>,
    pub samples: Vec<Sample>,
}

impl Entry {
    pub fn ran(&self) -> bool {
        !self.samples.is_empty()
    }

    pub fn median(&self, figure: impl Fn(&Sample) -> f64) -> f64 {
        median(self.samples.iter().map(figure))
    }
}

/// The contenders of one workload.
pub struct Field {
    pub workload: Workload,
    pub entries: Vec<Entry>,
}
