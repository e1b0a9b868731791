//! What each production form of Redis promises beyond the behaviour suite, on real servers.
//!
//! The groups' methods block, so a test that has tasks running meanwhile is multi-threaded.

mod acl;
mod bad_urls;
mod cluster;
mod common;
mod demotion;
mod eviction;
mod kvrocks;
#[path = "../faults/logs.rs"]
mod logs;
mod proxies;
mod quorum;
mod replicas;
mod restart_grace;
mod scripts_off;
mod sentinel;
mod server_conditions;
#[cfg(feature = "tls")]
mod tls;
