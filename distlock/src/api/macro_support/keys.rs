//! Renders an attribute's keys, and makes a request for them.

use std::fmt::{self, Display, Write};

use crate::api::global::existing_global;
use crate::types::key::MAX_KEYS;
use crate::{Error, LockRequest, Locker};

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

/// The same as `Display`, but a type that lacks it gets a compile error that is about keys.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be part of a lock key, because it does not implement `Display`",
    label = "a placeholder in this key has the type `{Self}`",
    note = "implement `Display` for it, or name a field or a method that has it, as in `<order.id>` or `<path.display()>`",
    note = "compute any other value in `with(name = ..)`, and use `each(name in ..)` for a list or an `Option`"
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

/// The same as `IntoIterator`, with a compile error that is about `each`.
#[diagnostic::on_unimplemented(
    message = "`each` needs something to iterate over, and `{Self}` is not `IntoIterator`",
    label = "this gives no items",
    note = "give it a list or an `Option`, or use `with(name = ..)` for a single value"
)]
pub trait Items<T> {
    /// Starts the iteration.
    fn items(self) -> impl Iterator<Item = T>;
}

#[diagnostic::do_not_recommend]
impl<I: IntoIterator> Items<I::Item> for I {
    fn items(self) -> impl Iterator<Item = I::Item> {
        self.into_iter()
    }
}

/// Visits the items of an `each`. It stops after one more than a request may have, so that an endless
/// iterator makes the request fail.
pub fn for_each<T>(items: impl Items<T>, visit: impl FnMut(T)) {
    items.items().take(MAX_KEYS + 1).for_each(visit);
}

/// Why a call makes no request.
#[derive(Debug)]
pub enum NoRequest {
    /// The call fails with this error.
    Failed(Error),
    /// The body runs with no lock. These are the attribute's templates, and its locker if it has one.
    NoKey(&'static str, Option<Locker>),
}

/// One attribute's templates joined into one text, and the keys that were rendered from them.
#[derive(Debug)]
pub struct Keys<const N: usize>(pub &'static str, pub [Key; N]);

impl<const N: usize> Keys<N> {
    /// Starts a request for these keys on `locker`.
    pub fn on(self, locker: &Locker) -> Result<LockRequest, NoRequest> {
        request(self.0, &self.1, Some(locker))
    }

    /// Starts a request for these keys on the global locker.
    pub fn on_global(self) -> Result<LockRequest, NoRequest> {
        request(self.0, &self.1, None)
    }
}

/// [`Keys`] for an attribute with `when` or `each`, which may have any number of keys.
#[derive(Debug)]
pub struct KeyList(&'static str, Vec<Key>);

impl KeyList {
    /// Starts with no key.
    pub fn new(templates: &'static str) -> Self {
        Self(templates, Vec::new())
    }

    /// Adds a key.
    pub fn push(&mut self, key: Key) {
        self.1.push(key);
    }

    /// Starts a request for these keys on `locker`.
    pub fn on(self, locker: &Locker) -> Result<LockRequest, NoRequest> {
        request(self.0, &self.1, Some(locker))
    }

    /// Starts a request for these keys on the global locker.
    pub fn on_global(self) -> Result<LockRequest, NoRequest> {
        request(self.0, &self.1, None)
    }
}

/// Without a `locker` it uses the global one. A call with no key needs none, and does not create it.
fn request(
    templates: &'static str,
    keys: &[Key],
    locker: Option<&Locker>,
) -> Result<LockRequest, NoRequest> {
    if keys.is_empty() {
        let locker = locker.or(existing_global());
        return Err(NoRequest::NoKey(templates, locker.cloned()));
    }
    let locker = match locker {
        Some(locker) => locker,
        None => crate::global().map_err(NoRequest::Failed)?,
    };
    // A key with a value missing would lock the wrong thing.
    if keys.iter().any(|key| key.0.is_none()) {
        return Err(NoRequest::Failed(Error::invalid(
            "the `Display` of a value in the key returned an error",
        )));
    }
    let request = locker.lock_all(keys.iter().flat_map(|key| &key.0));
    Ok(request.name(templates))
}
