//! What a user calls before a lock is held, and what the attribute expands to.

mod builder;
mod global;
mod locker;
#[doc(hidden)]
pub mod macro_support;
mod request;
#[cfg(any(feature = "actix", feature = "axum", feature = "tonic"))]
mod response;
pub mod testing;

pub use self::builder::LockerBuilder;
pub use self::global::{global, set_global};
pub use self::locker::Locker;
pub use self::request::{LockRequest, OnLost};
