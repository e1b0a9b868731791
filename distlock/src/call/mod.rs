//! One call: its keys, its guard and its body.
//!
//! [`acquire`] gets each key of a request, from `process` or by re-entry, and returns a [`Guard`].
//! [`run_locked`] polls a body for as long as that guard's [`Lease`] is valid, and then releases.
//! [`run_detached`] does that in a task of its own, and [`run_blocking`] runs a body that blocks.

mod acquire;
mod blocking;
mod detach;
mod free_keys;
mod guard;
mod key_hold;
mod key_wait;
mod lease;
#[cfg(feature = "metrics")]
mod metrics;
mod reentry;
mod release;
mod run;
mod unpolled;

pub(crate) use self::acquire::{acquire, acquire_no_key};
pub(crate) use self::blocking::run_blocking;
pub(crate) use self::detach::run_detached;
pub use self::guard::Guard;
pub use self::lease::Lease;
pub(crate) use self::run::run_locked;
