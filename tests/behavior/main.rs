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
mod min_hold;
mod operating;
mod permits;
mod redis_forms;
mod reentry;
mod release;
mod room;
mod separate_lockers;
mod several_keys;
mod shared;
mod shared_fairness;
mod shutdown;
mod status;
mod unpolled;
mod unsupported;
mod waiting;

use deployments::{Directory, Memory};
use distlock_test_support::RedisServer;
#[cfg(feature = "stores")]
use distlock_test_support::Store;

suite!(memory, Memory, [all_kinds, held_for, operating]);
suite!(
    file,
    Directory::new(),
    [
        separate_lockers,
        shared,
        min_hold,
        no_permits,
        held_for,
        operating
    ]
);
suite!(redis, RedisServer::start(), [scripted_redis]);
suite!(redis_sentinel, redis_forms::sentinel(), [scripted_redis]);
suite!(redis_cluster, redis_forms::cluster(), [scripted_redis]);
suite!(
    redis_quorum,
    redis_forms::quorum(),
    [separate_lockers, expiry, all_kinds, held_for, operating]
);
suite!(redis_replicas, redis_forms::replicas(), [scripted_redis]);
suite!(
    redis_scripts_off,
    redis_forms::scripts_off(),
    [exclusive_redis, held_for]
);
#[cfg(feature = "tls")]
suite!(redis_tls, redis_forms::tls(), [scripted_redis]);
suite!(kvrocks, RedisServer::kvrocks(), [scripted_redis]);
suite!(
    kvrocks_scripts_off,
    redis_forms::kvrocks("scripts=off"),
    [exclusive_redis, held_for]
);
suite!(
    kvrocks_redisson,
    redis_forms::kvrocks("layout=redisson"),
    [exclusive_redis]
);
suite!(redis_socket, redis_forms::socket(), [scripted_redis]);
suite!(redis_database, redis_forms::database(), [scripted_redis]);
suite!(redis_acl, redis_forms::smallest_acl(), [scripted_redis]);
suite!(redisson, redis_forms::redisson(), [exclusive_redis]);
suite!(
    redisson_cluster,
    redis_forms::redisson_cluster(),
    [exclusive_redis]
);

#[cfg(feature = "stores")]
suite!(
    mysql,
    Store::MySql.shared(),
    [sessions, no_shared, no_permits, no_operating]
);
#[cfg(feature = "stores")]
suite!(
    postgres,
    Store::Postgres.shared(),
    [sessions, shared, shared_fairness, no_permits, no_operating]
);
#[cfg(feature = "stores")]
suite!(
    zookeeper,
    Store::ZooKeeper.shared(),
    [
        sessions,
        shared,
        shared_fairness,
        permits,
        held_for,
        operating
    ]
);
