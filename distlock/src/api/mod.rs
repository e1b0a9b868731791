//! What a user calls before a lock is held.

pub(crate) mod global;
pub(crate) mod locker;
#[doc(hidden)]
pub mod macro_support;
pub(crate) mod request;
#[cfg(any(feature = "actix", feature = "axum", feature = "tonic"))]
mod response;
