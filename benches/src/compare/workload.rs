//! The workloads of the comparison.

use clap::ValueEnum;

use crate::protocol::Mode;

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
    /// 4 processes, requests at rising rates, 1,000 keys with a Zipf distribution, GET + SET
    OpenLoop,
}

impl Workload {
    /// The number of processes, and the number of tasks in each. In the open loop, that is the most
    /// requests that a process serves at once.
    pub fn processes_and_tasks(self) -> (usize, usize) {
        match self {
            Self::Single => (1, 1),
            Self::ManyKeys => (1, 256),
            Self::ManyTasks | Self::ManyTasksDelayed => (4, 16),
            Self::ManyProcesses | Self::ManyProcessesDelayed => (8, 1),
            Self::OpenLoop => (4, 200),
        }
    }

    pub fn mode(self) -> Mode {
        match self {
            Self::Single | Self::ManyKeys => Mode::OwnKeys,
            Self::OpenLoop => Mode::OpenLoop,
            _ => Mode::OneKey,
        }
    }

    /// Returns whether tasks compete for keys.
    pub fn is_contended(self) -> bool {
        self.mode() != Mode::OwnKeys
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
            Self::OpenLoop => "Open loop, 4 processes, 1,000 keys",
        }
    }
}
