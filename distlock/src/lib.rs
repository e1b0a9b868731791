//! A distributed lock in one attribute.
//!
//! The key comes from the function's arguments and is checked at compile time. The lock is taken
//! before the body starts, renewed while it runs, and released however it ends. The function can be
//! async, or it can block.
//!
//! ```
//! use distlock::{Locker, distributed_lock};
//!
//! #[distributed_lock(key = "coupon:<coupon_id>", ttl = "30s", wait = "5s")]
//! async fn claim(coupon_id: u64, user_id: u64) -> Result<String, distlock::Error> {
//!     Ok(format!("coupon {coupon_id} goes to user {user_id}"))
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
//! // In production: "redis://127.0.0.1:6379", or leave this out and set DISTLOCK_URL.
//! distlock::set_global(Locker::connect("memory://").await?)?;
//! assert_eq!(claim(7, 42).await?, "coupon 7 goes to user 42");
//! # Ok(()) }
//! ```
//!
//! [`Locker`] lists the URLs, and [`LockRequest`] takes the same locks without the attribute.
//!
//! | cargo feature | adds |
//! | --- | --- |
//! | `redis` (default), `sentinel`, `cluster`, `tls` | Redis and Valkey: one server, Sentinel, Cluster and TLS |
//! | `mysql`, `postgres`, `zookeeper`, `etcd` | those stores |
//! | `axum`, `actix`, `tonic` | [`Error`] as that framework's response |
//! | `metrics` | wait time, hold time, outcomes and locks held, through the `metrics` crate |
//!
//! No lock can stop a process that is paused between two awaits, and none survives a server that
//! loses its keys. Where a late write would do harm, send the number from [`Lease::fence`] with it.

#![cfg_attr(docsrs, feature(doc_cfg))]
#![warn(missing_docs, missing_debug_implementations, unreachable_pub)]
// Some shared code is used only by the stores that have a server.
#![cfg_attr(not(feature = "redis"), allow(dead_code, unused_variables))]

// docs/design.md describes these layers, and scripts/check-imports checks their order.
mod api;
mod backend;
mod call;
mod process;
mod runtime;
mod types;

#[doc(hidden)]
pub use api::macro_support as __private;

pub use distlock_macros::distributed_lock;

pub use api::{LockRequest, Locker, LockerBuilder, OnLost, global, set_global, testing};
pub use call::{Guard, Lease};
pub use types::credentials::Credentials;
pub use types::error::{Error, ErrorKind};
pub use types::status::{Holder, Status};
