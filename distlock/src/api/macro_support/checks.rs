//! Compile-time checks that need types, which the macro cannot see. None has an effect at run time.

use std::marker::PhantomData;
use std::ops::Deref;

use super::{CarriesError, recover, stand_in};
use crate::Error;

/// The same as `Send`, with a compile error that is about `detach`.
#[diagnostic::on_unimplemented(
    message = "with `detach`, every argument must be `Send + 'static`, and `{Self}` is not `Send`",
    label = "this argument moves to a task of its own",
    note = "use a type that is `Send`, such as `Arc` in place of `Rc`, or remove `detach`"
)]
pub trait Detachable {}

#[diagnostic::do_not_recommend]
impl<T: Send> Detachable for T {}

/// Checks an argument of a function with `detach`.
pub fn detachable<T: Detachable>(_argument: &T) {}

/// The same as `Copy`, with a compile error that is about `detach`.
#[diagnostic::on_unimplemented(
    message = "with `detach`, `or_else` can use only `Copy` arguments, and `{Self}` is not `Copy`",
    label = "this argument moves to the body's task, and `or_else` uses it too",
    note = "leave it out of `or_else`, where `error.key()` gives the key"
)]
pub trait Copyable {}

#[diagnostic::do_not_recommend]
impl<T: Copy> Copyable for T {}

/// Checks an argument that both a detached body and `or_else` use.
pub fn copyable<T: Copyable>(_argument: &T) {}

/// Finds out whether the `T` that a plain `fn` returns is a future, or a `Result` or `Option` of one.
///
/// `Returned::of(&outcome).kind()` calls the first method named `kind` whose bounds hold, along the
/// chain of `Deref`s from this type to `Wrapped` and then `IsValue`. The expansion handles a lock
/// error with a method of the result, which does not compile for `IsFuture`.
#[derive(Debug)]
pub struct Returned<T>(Wrapped<T>);

#[derive(Debug)]
pub struct Wrapped<T>(PhantomData<T>);

#[derive(Debug)]
pub struct IsValue;

#[derive(Debug)]
pub struct IsFuture;

impl<T> Returned<T> {
    /// Takes `T` from the outcome of the call, because the signature may only say `impl Trait`.
    pub fn of(_outcome: &Result<T, Error>) -> Self {
        Self(Wrapped(PhantomData))
    }
}

impl<T> Deref for Returned<T> {
    type Target = Wrapped<T>;

    fn deref(&self) -> &Wrapped<T> {
        &self.0
    }
}

impl<T> Deref for Wrapped<T> {
    type Target = IsValue;

    fn deref(&self) -> &IsValue {
        &IsValue
    }
}

impl<F: IntoFuture> Returned<F> {
    /// The function returns a future.
    pub fn kind(&self) -> IsFuture {
        IsFuture
    }
}

impl<F: IntoFuture, E> Wrapped<Result<F, E>> {
    pub fn kind(&self) -> IsFuture {
        IsFuture
    }
}

impl<F: IntoFuture> Wrapped<Option<F>> {
    pub fn kind(&self) -> IsFuture {
        IsFuture
    }
}

impl IsValue {
    pub fn kind(&self) -> Self {
        Self
    }

    pub fn carry<T: CarriesError>(self, error: Error) -> T {
        T::carry(error)
    }

    pub fn recover<T>(
        self,
        error: Error,
        template: &'static str,
        or_else: impl FnOnce(Error) -> T,
    ) -> T {
        recover(error, template, or_else)
    }
}

/// No type implements this.
#[diagnostic::on_unimplemented(
    message = "this function returns a future, which would run after the lock is released",
    label = "the lock would cover only the making of the future",
    note = "write `async fn`, or make the whole body `async move {{ .. }}` or `Box::pin(async move {{ .. }})`"
)]
pub trait BlockingOutput {}

impl IsFuture {
    pub fn carry<T: BlockingOutput>(self, _error: Error) -> T {
        stand_in()
    }

    pub fn recover<T: BlockingOutput>(self, _: Error, _: &str, _: impl FnOnce(Error) -> T) -> T {
        stand_in()
    }
}
