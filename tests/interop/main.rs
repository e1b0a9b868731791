//! Locks shared with the real Redisson and the real redis-py. `scripts/test-interop` installs them
//! and runs these tests, which `cargo test` leaves out.

mod fixture;
mod peer;
mod redis_py;
mod redisson;
#[path = "../faults/worker.rs"]
mod worker;
