//! One suite of behaviours, run on every backend.
//!
//! To add a backend, implement `Deployment` in `deployments.rs` and add a line below, naming the
//! groups of `suite.rs` that it promises beyond the core.

#[macro_use]
mod suite;

mod deployments;
mod exclusion;
mod expiry;
mod fairness;
mod fencing;
mod fixture;
mod keys;
mod leases;
mod memory_only;
mod reentry;
mod release;
mod separate_lockers;
mod shutdown;
mod status;
mod waiting;

use deployments::{Directory, Memory};
use distlock_test_support::RedisServer;

suite!(memory, Memory, []);
suite!(file, Directory::new(), [separate_lockers]);
suite!(
    redis,
    RedisServer::start(),
    [separate_lockers, expiry, fairness]
);
