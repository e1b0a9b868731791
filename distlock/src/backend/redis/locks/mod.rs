//! The four ways to keep a lock on Redis.

pub(crate) mod in_flight;
pub(crate) mod native;
pub(crate) mod no_scripts;
pub(crate) mod redisson;
pub(crate) mod redlock;
pub(crate) mod restore;
pub(crate) mod votes;
