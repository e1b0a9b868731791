//! What can go wrong with MySQL, PostgreSQL, ZooKeeper and files. The behaviour suite runs on them too.

/// A test of each of this module's cases on each of these stores.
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

mod all;
mod fencing_pattern;
mod file;
mod mysql;
mod postgres;
mod relay;
mod rig;
mod sql;
#[allow(dead_code)]
#[path = "../faults/worker.rs"]
mod worker;
mod zookeeper;
mod zookeeper_sessions;
