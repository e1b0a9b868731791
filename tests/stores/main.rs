//! Faults and configuration of MySQL, PostgreSQL, ZooKeeper, etcd and `file://`. The behaviour
//! suite covers what they have in common with every other store.

/// Defines a test for each listed function of the calling module, on each listed store.
macro_rules! on_stores {
    ([$($module:ident: $store:ident),*], $cases:tt) => {
        $(on_stores!($module, $store, $cases);)*
    };
    ($module:ident, $store:ident, [$($case:ident,)*]) => {
        mod $module {
            $(
                #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
                async fn $case() {
                    super::$case(distlock_test_support::Store::$store).await;
                }
            )*
        }
    };
}

mod etcd;
mod etcd_cluster;
mod etcd_faults;
mod etcd_fixture;
mod etcd_leases;
mod etcd_login;
mod etcd_urls;
mod etcd_waiting;
mod fencing_pattern;
mod file;
mod file_peer;
mod file_users;
mod fixture;
mod lease_table;
#[path = "../faults/logs.rs"]
mod logs;
mod mysql;
mod mysql_doctor;
mod mysql_login;
mod mysql_tls;
mod postgres;
mod postgres_doctor;
mod postgres_environment;
mod postgres_passwords;
mod postgres_pooler;
mod postgres_tls;
mod postgres_urls;
mod session_stores;
mod sql;
#[allow(dead_code)]
#[path = "../faults/worker.rs"]
mod worker;
mod zookeeper;
mod zookeeper_readers;
