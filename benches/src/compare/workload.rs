//! The workloads.

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Workload {
    /// 1 task, 1 key, empty body
    Single,
    /// 256 tasks, a key each, empty body
    Spread,
    /// 4 processes × 16 tasks, one key, GET + SET
    Crowd,
    /// 8 processes × 1 task, one key, GET + SET
    Fleet,
    /// `crowd`, with 1 ms added to each round trip
    #[value(name = "crowd-1ms")]
    CrowdDelayed,
    /// `fleet`, with 1 ms added to each round trip
    #[value(name = "fleet-1ms")]
    FleetDelayed,
}

impl Workload {
    /// Processes, and tasks in each.
    pub fn shape(self) -> (usize, usize) {
        match self {
            Self::Single => (1, 1),
            Self::Spread => (1, 256),
            Self::Crowd | Self::CrowdDelayed => (4, 16),
            Self::Fleet | Self::FleetDelayed => (8, 1),
        }
    }

    pub fn is_hot(self) -> bool {
        !matches!(self, Self::Single | Self::Spread)
    }

    pub fn is_delayed(self) -> bool {
        matches!(self, Self::CrowdDelayed | Self::FleetDelayed)
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Single => "1 task, 1 key",
            Self::Spread => "256 tasks, a key each",
            Self::Crowd => "4 processes × 16 tasks, one key",
            Self::Fleet => "8 processes × 1 task, one key",
            Self::CrowdDelayed => "4 processes × 16 tasks, one key, +1 ms",
            Self::FleetDelayed => "8 processes × 1 task, one key, +1 ms",
        }
    }
}
