//! What each Redis deployment guarantees beyond the behaviour suite, tested on real servers.
//!
//! The methods of a server group block their thread. A test whose tasks must run during such a call
//! therefore uses a multi-threaded runtime.

mod acl;
mod bad_urls;
#[cfg(feature = "tls")]
mod certificates;
mod cluster;
mod credentials;
mod demotion;
mod eviction;
mod fixture;
mod force_release;
mod kvrocks;
#[path = "../faults/logs.rs"]
mod logs;
mod proxies;
mod redlock;
mod replicas;
mod resp2;
mod restart_grace;
mod scripts_off;
mod sentinel;
mod server_conditions;
#[cfg(feature = "tls")]
mod tls;
