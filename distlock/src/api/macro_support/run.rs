//! Runs an attribute's body under the request that its keys gave.

use std::future::ready;

use futures_util::future::BoxFuture;

use super::NoRequest;
use crate::{Error, Guard, Lease, LockRequest, call};

/// Returns the future of the guard, and whether a loss cancels the body.
fn start(
    request: Result<LockRequest, NoRequest>,
) -> (BoxFuture<'static, Result<Guard, Error>>, bool) {
    let outcome = match request {
        Ok(request) => {
            let cancel_on_loss = request.cancels_on_loss();
            return (request.into_future(), cancel_on_loss);
        }
        Err(NoRequest::Failed(error)) => Err(error),
        Err(NoRequest::NoKey(templates, locker)) => {
            let locker = locker.as_ref().map(|locker| &locker.0);
            Ok(call::acquire_no_key(locker, templates))
        }
    };
    (Box::pin(ready(outcome)), false)
}

/// Does what [`LockRequest::run`] does.
pub fn run<F, Fut>(
    request: Result<LockRequest, NoRequest>,
    body: F,
) -> impl Future<Output = Result<Fut::Output, Error>>
where
    F: FnOnce(Lease) -> Fut,
    Fut: Future,
{
    let (acquiring, cancel_on_loss) = start(request);
    call::run_locked(acquiring, cancel_on_loss, body)
}

/// [`run`] for the option `detach`. If it returned `impl Future`, the compiler would report an
/// argument that is not `'static` a second time, at the `.await`.
pub fn run_detached<F, Fut, T>(
    request: Result<LockRequest, NoRequest>,
    body: F,
) -> BoxFuture<'static, Result<T, Error>>
where
    F: FnOnce(Lease) -> Fut + Send + 'static,
    Fut: Future<Output = T> + Send + 'static,
    T: Send + 'static,
{
    let (acquiring, cancel_on_loss) = start(request);
    Box::pin(call::run_detached(acquiring, cancel_on_loss, body))
}

/// Does what [`LockRequest::run_blocking`] does.
pub fn run_blocking<T>(
    request: Result<LockRequest, NoRequest>,
    body: impl FnOnce(Lease) -> T,
) -> Result<T, Error> {
    call::run_blocking(start(request).0, body)
}
