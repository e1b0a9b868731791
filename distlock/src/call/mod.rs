//! One call: its keys, its guard and its body.
//!
//! [`acquire`] gets each key of a request, from `process` or by re-entry, and returns a [`Guard`].
//! [`run_locked`] polls a body for as long as that guard's [`Lease`] is valid, and then releases.

mod acquire;
mod guard;
mod key_hold;
mod lease;
#[cfg(feature = "metrics")]
mod metrics;
mod reentry;
mod run;
mod unpolled;

pub(crate) use self::acquire::acquire;
pub use self::guard::Guard;
pub use self::lease::Lease;
pub(crate) use self::run::run_locked;
