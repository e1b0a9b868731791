//! Carries requests to the cluster. It knows nothing about locks, and all of it must run on the
//! background thread. Each file uses only those that follow it here.
//!
//! - `batch.rs` combines the transactions of many callers into one.
//! - `watch.rs` runs every watch on one stream.
//! - `client.rs` chooses a member, and moves to another when that one fails.
//! - `connection.rs` is one connection to one member, with its login.
//! - `failure.rs` says what an error means for the request and for its connection.

mod batch;
mod client;
mod connection;
mod failure;
mod watch;

pub(super) use self::batch::{Batcher, Outcome};
pub(super) use self::client::Client;
pub(super) use self::connection::Connection;
pub(super) use self::failure::{Cause, Failure};
pub(super) use self::watch::{Watch, Watches};

/// The name of the store in error messages.
const STORE: &str = "etcd";
