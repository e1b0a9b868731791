//! One call: its keys, its guard and its body.

pub(crate) mod acquire;
pub(crate) mod guard;
pub(crate) mod key_hold;
pub(crate) mod lease;
#[cfg(feature = "metrics")]
mod metrics;
pub(crate) mod reentry;
pub(crate) mod run;
pub(crate) mod unpolled;
