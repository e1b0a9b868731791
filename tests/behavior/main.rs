//! One suite of behaviours, run on every backend.
//!
//! To add a backend, implement `Deployment` in `deployments.rs` and add a line below, naming the
//! groups of `suite.rs` that it supports beyond the `core` group.

#[macro_use]
mod suite;

mod admin;
mod blocking;
mod deployments;
mod detach;
mod drain;
mod exclusion;
mod expiry;
mod fairness;
mod fencing;
mod fixture;
mod keep;
mod keys;
mod leases;
mod memory_only;
mod min_hold;
mod occupancy;
mod permits;
mod redis_deployments;
mod reentry;
mod release;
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
use distlock_test_support::{Envoy, RedisServer, Twemproxy};
#[cfg(feature = "stores")]
use distlock_test_support::{LeaseTable, Store};

/// The cases that do not depend on the backend run once, here.
mod any_backend {
    fn start() -> distlock_test_support::RedisServer {
        distlock_test_support::RedisServer::start()
    }

    group!(any_backend);
    group!(deadlines);
}

suite!(memory, Memory, [all_options, held_for, admin, deadlines]);
suite!(
    file,
    Directory::new(),
    [
        separate_lockers,
        shared,
        shared_admin,
        min_hold,
        no_permits,
        held_for,
        admin
    ]
);
suite!(redis, RedisServer::start(), [full]);
suite!(redis_sentinel, redis_deployments::sentinel(), [full]);
suite!(redis_cluster, redis_deployments::cluster(), [full]);
suite!(
    redlock,
    redis_deployments::redlock(),
    [separate_lockers, expiry, all_options, held_for, admin]
);
suite!(redis_replicas, redis_deployments::replicas(), [full]);
suite!(
    redis_scripts_off,
    redis_deployments::scripts_off(),
    [exclusive_only_redis, held_for]
);
#[cfg(feature = "tls")]
suite!(redis_tls, redis_deployments::tls(), [full]);
suite!(
    redis_resp2,
    redis_deployments::resp2("layout=distlock"),
    [full]
);
suite!(
    twemproxy,
    redis_deployments::behind(Twemproxy::start(2)),
    [sharding_proxy]
);
suite!(
    envoy,
    redis_deployments::behind(Envoy::Resp2.start(2)),
    [sharding_proxy]
);
suite!(kvrocks, RedisServer::kvrocks(), [full]);
suite!(
    kvrocks_scripts_off,
    redis_deployments::kvrocks("scripts=off"),
    [exclusive_only_redis, held_for]
);
suite!(
    kvrocks_redisson,
    redis_deployments::kvrocks("layout=redisson"),
    [exclusive_only_redis]
);
suite!(redis_socket, redis_deployments::socket(), [full]);
suite!(redis_database, redis_deployments::database(), [full]);
suite!(redis_acl, redis_deployments::smallest_acl(), [full]);
suite!(
    redisson,
    redis_deployments::redisson(),
    [exclusive_only_redis]
);
suite!(
    redisson_cluster,
    redis_deployments::redisson_cluster(),
    [exclusive_only_redis]
);

#[cfg(feature = "stores")]
suite!(
    mysql,
    Store::MySql.shared(),
    [session_store, no_shared, no_permits, no_admin]
);
#[cfg(feature = "stores")]
suite!(
    postgres,
    Store::Postgres.shared(),
    [session_store, shared, shared_fairness, no_permits, no_admin]
);
#[cfg(feature = "stores")]
suite!(mysql_table, LeaseTable::on(Store::MySql.shared()), [full]);
#[cfg(feature = "stores")]
suite!(
    postgres_table,
    LeaseTable::on(Store::Postgres.shared()),
    [full]
);
#[cfg(feature = "stores")]
suite!(
    pgbouncer_table,
    LeaseTable::behind_pgbouncer(Store::Postgres.shared()),
    [full]
);
#[cfg(feature = "stores")]
suite!(etcd, Store::Etcd.shared(), [full]);
#[cfg(feature = "stores")]
suite!(
    zookeeper,
    Store::ZooKeeper.shared(),
    [
        session_store,
        shared,
        shared_fairness,
        shared_admin,
        permits,
        held_for,
        admin
    ]
);
