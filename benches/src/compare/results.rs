//! The results of the comparison.

use super::contender::Contender;
use super::workload::Workload;
use crate::stats::median;

/// One measurement of one contender. Commands, round trips and CPU are for each lock acquired, and
/// include those of the body.
pub struct Sample {
    pub throughput: f64,
    /// The share of the requests that got their lock before the round ended.
    pub served: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub worst_ms: f64,
    pub commands: f64,
    pub round_trips: f64,
    pub server_cpu_micros: f64,
    pub client_cpu_micros: f64,
}

/// The results of one contender on one workload, with a sample for each round.
pub struct ContenderResults {
    pub contender: Contender,
    /// A program that the contender needs and that is not installed. If set, it does not run.
    pub missing_tool: Option<&'static str>,
    pub samples: Vec<Sample>,
}

impl ContenderResults {
    pub fn has_run(&self) -> bool {
        !self.samples.is_empty()
    }

    pub fn median(&self, figure: impl Fn(&Sample) -> f64) -> f64 {
        median(self.samples.iter().map(figure))
    }
}

/// The results of all the contenders on one workload.
pub struct WorkloadResults {
    pub workload: Workload,
    pub entries: Vec<ContenderResults>,
}
