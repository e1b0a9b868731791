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
mod redis_forms;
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
suite!(
    redis_sentinel,
    redis_forms::sentinel(),
    [separate_lockers, expiry, fairness]
);
suite!(
    redis_cluster,
    redis_forms::cluster(),
    [separate_lockers, expiry, fairness]
);
suite!(
    redis_quorum,
    redis_forms::quorum(),
    [separate_lockers, expiry]
);
suite!(
    redis_replicas,
    redis_forms::replicas(),
    [separate_lockers, expiry, fairness]
);
suite!(
    redis_scripts_off,
    redis_forms::scripts_off(),
    [separate_lockers, expiry]
);
#[cfg(feature = "tls")]
suite!(
    redis_tls,
    redis_forms::tls(),
    [separate_lockers, expiry, fairness]
);
suite!(
    redis_socket,
    redis_forms::socket(),
    [separate_lockers, expiry, fairness]
);
suite!(
    redis_database,
    redis_forms::database(),
    [separate_lockers, expiry, fairness]
);
suite!(
    redis_acl,
    redis_forms::smallest_acl(),
    [separate_lockers, expiry, fairness]
);
