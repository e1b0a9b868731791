//! Runs worker processes against real servers under a seeded schedule of faults, and checks the
//! history that they record. docs/guarantees.md says what is promised under each fault.

// Each module uses only those listed below it.
mod report;
mod round;

mod check;
mod crew;
mod store;
pub mod worker;

mod fault;
mod history;
mod register;
mod workload;

mod clock;

pub use check::{Rule, Violation};
pub use fault::Fault;
pub use report::{Report, summary};
pub use round::{Outcome, Plan};
pub use store::Form;
pub use worker::Flaw;
pub use workload::Kind;
