//! The parts of distlock's interface that the workers use and that its first release lacks.
//!
//! A worker of that release is built with `old_worker/program.rs`, which replaces this module.

use distlock::{Error, Guard, Lease, LockRequest, LockerBuilder};

/// Whether the calls of this module can be made.
pub const IS_AVAILABLE: bool = true;

pub fn without_awaiting_releases(builder: LockerBuilder) -> LockerBuilder {
    builder.await_release(false)
}

pub fn keep(lease: &Lease) -> Guard {
    lease.keep()
}

pub fn run_blocking<T>(request: LockRequest, body: impl FnOnce(Lease) -> T) -> Result<T, Error> {
    request.run_blocking(body)
}

pub async fn run_detached<Fut: Future<Output = ()> + Send + 'static>(
    request: LockRequest,
    body: impl FnOnce(Lease) -> Fut + Send + 'static,
) -> Result<(), Error> {
    // The attribute's `detach` expands to this function.
    distlock::__private::run_detached(Ok(request), body).await
}
