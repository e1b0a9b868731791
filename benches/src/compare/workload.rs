//! The workloads of the comparison.

use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Workload {
    /// 1 task, 1 key, empty body
    Single,
    /// 256 tasks, a key each, empty body
    #[value(alias = "spread")]
    ManyKeys,
    /// 4 processes × 16 tasks, one key, GET + SET
    #[value(alias = "crowd")]
    ManyTasks,
    /// 8 processes × 1 task, one key, GET + SET
    #[value(alias = "fleet")]
    ManyProcesses,
    /// `many-tasks`, with 1 ms added to each round trip
    #[value(name = "many-tasks-1ms", alias = "crowd-1ms")]
    ManyTasksDelayed,
    /// `many-processes`, with 1 ms added to each round trip
    #[value(name = "many-processes-1ms", alias = "fleet-1ms")]
    ManyProcessesDelayed,
}

impl Workload {
    /// The number of processes, and the number of tasks in each.
    pub fn processes_and_tasks(self) -> (usize, usize) {
        match self {
            Self::Single => (1, 1),
            Self::ManyKeys => (1, 256),
            Self::ManyTasks | Self::ManyTasksDelayed => (4, 16),
            Self::ManyProcesses | Self::ManyProcessesDelayed => (8, 1),
        }
    }

    /// Returns whether all tasks use the same key.
    pub fn is_contended(self) -> bool {
        !matches!(self, Self::Single | Self::ManyKeys)
    }

    /// Returns whether the clients connect through the delaying proxy.
    pub fn is_delayed(self) -> bool {
        matches!(self, Self::ManyTasksDelayed | Self::ManyProcessesDelayed)
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Single => "1 task, 1 key",
            Self::ManyKeys => "256 tasks, a key each",
            Self::ManyTasks => "4 processes × 16 tasks, one key",
            Self::ManyProcesses => "8 processes × 1 task, one key",
            Self::ManyTasksDelayed => "4 processes × 16 tasks, one key, +1 ms",
            Self::ManyProcessesDelayed => "8 processes × 1 task, one key, +1 ms",
        }
    }
}
