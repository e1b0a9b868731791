//! What `#[distributed_lock]` expands to, and what the `distlock` program needs.
//!
//! It is exported as `__private`, and is not part of the public interface. It may change in any
//! release, because the macro crate and the program depend on one exact version of this crate.

use std::fmt::{self, Display, Write};
use std::future::ready;

use crate::call::run_locked;
pub use crate::types::diagnostic::Diagnostic;
use crate::{Error, Lease, LockRequest, Locker};

/// A key that is being rendered from a template. It holds `None` once a value has failed to format.
#[derive(Debug)]
pub struct Key(Option<String>);

impl Key {
    /// Starts with the text before the first placeholder.
    pub fn new(head: &str) -> Self {
        // This leaves room for an id or two, so that most keys need one allocation.
        let mut text = String::with_capacity(head.len() + 48);
        text.push_str(head);
        Self(Some(text))
    }

    /// Appends a placeholder's value and the text that follows it.
    pub fn part<T: KeyPart + ?Sized>(self, value: &T, text_after: &str) -> Self {
        Self(self.0.and_then(|mut text| {
            value.append_to(&mut text).ok()?;
            Some(text + text_after)
        }))
    }
}

/// One attribute's templates joined into one text, and the keys that were rendered from them.
#[derive(Debug)]
pub struct Keys<const N: usize>(pub &'static str, pub [Key; N]);

impl<const N: usize> Keys<N> {
    /// Starts a request for these keys on `locker`.
    pub fn on(self, locker: &Locker) -> Result<LockRequest, Error> {
        // A key with a value missing would lock the wrong thing.
        if self.1.iter().any(|key| key.0.is_none()) {
            return Err(Error::invalid(
                "the `Display` of a value in the key returned an error",
            ));
        }
        let mut request = locker.lock_all(self.1.iter().flat_map(|key| &key.0));
        request.template = self.0;
        Ok(request)
    }

    /// Starts a request for these keys on the global locker.
    pub fn on_global(self) -> Result<LockRequest, Error> {
        self.on(crate::global()?)
    }
}

/// The same as `Display`, but a type that lacks it gets a compile error that is about keys.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be part of a lock key, because it does not implement `Display`",
    label = "a placeholder in this key has the type `{Self}`",
    note = "implement `Display` for it, or name one of its fields, as in `<order.id>`"
)]
pub trait KeyPart {
    /// Writes the value at the end of `key`.
    fn append_to(&self, key: &mut String) -> fmt::Result;
}

#[diagnostic::do_not_recommend]
impl<T: Display + ?Sized> KeyPart for T {
    fn append_to(&self, key: &mut String) -> fmt::Result {
        write!(key, "{self}")
    }
}

/// A return type that needs no `or_else`.
#[diagnostic::on_unimplemented(
    message = "the return type `{Self}` cannot carry a lock error",
    label = "not a `Result` whose error type implements `From<distlock::Error>`",
    note = "return such a `Result`, or handle the error with `or_else = |error| ..` in the attribute"
)]
pub trait CarriesError {
    /// The value that reports `error`.
    fn carry(error: Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T, E> CarriesError for Result<T, E>
where
    Error: Into<E>,
{
    fn carry(error: Error) -> Self {
        Err(error.into())
    }
}

/// Does what [`LockRequest::run`] does, or fails with the error in `request`.
pub fn run<F, Fut>(
    request: Result<LockRequest, Error>,
    body: F,
) -> impl Future<Output = Result<Fut::Output, Error>>
where
    F: FnOnce(Lease) -> Fut,
    Fut: Future,
{
    let cancel_on_loss = request.as_ref().is_ok_and(LockRequest::cancels_on_loss);
    let acquiring = match request {
        Ok(request) => request.into_future(),
        Err(error) => Box::pin(ready(Err(error))),
    };
    run_locked(acquiring, cancel_on_loss, body)
}

/// Calls `or_else`. Passing a closure through here tells the compiler its signature.
pub fn recover<T>(error: Error, or_else: impl FnOnce(Error) -> T) -> T {
    or_else(error)
}

/// Gives the type checker a `T` in code that never runs.
pub fn stand_in<T>() -> T {
    unreachable!("only called under `if false`, or beside a compile error")
}

/// The store's settings that matter to locks, for `distlock doctor`.
pub async fn diagnose(locker: &Locker) -> Result<Vec<Diagnostic>, Error> {
    locker.diagnose().await
}

/// How long the lease lasts unless it is renewed. It is `None` if the lease has no deadline.
pub fn time_left(lease: &Lease) -> Option<std::time::Duration> {
    lease.time_left()
}
