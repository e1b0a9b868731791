//! Tests distlock's guarantees under faults. docs/checker.md is the manual.
//!
//! A *round* starts one [`Deployment`] of real servers and three worker processes. The workers
//! acquire locks and write what they see to journals, while the round injects one [`Fault`] after
//! another. The journals together are the *history*, which is checked against each [`Rule`].

// The modules are listed in layers. A module imports only from its own layer and those below it.
mod plan;

mod report;
mod round;

mod check;
pub mod old_worker;
mod store;
pub mod worker;
mod worker_pool;

mod fault;
mod history;
mod register;
mod workload;

mod clock;
mod newer_api;
mod wait;

pub use check::{Rule, Violation};
pub use fault::Fault;
pub use plan::Plan;
pub use report::{Report, summary};
pub use store::Deployment;
pub use worker::Flaw;
pub use worker_pool::Variant;
pub use workload::{Call, Kind, WORKERS};
