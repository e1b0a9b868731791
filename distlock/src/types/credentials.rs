//! A user's name and password, and the function that provides them.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::future::BoxFuture;

/// The login for one new connection, which the function given to
/// [`LockerBuilder::credentials`](crate::LockerBuilder::credentials) returns.
///
/// ```
/// let credentials = distlock::Credentials::new("locks", "hunter2");
/// assert!(!format!("{credentials:?}").contains("hunter2"));
/// ```
#[derive(Clone, Default)]
pub struct Credentials {
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
}

impl Credentials {
    /// An empty `user` stands for the user that the URL names, or else the store's default user.
    ///
    /// ```
    /// let default_user = distlock::Credentials::new("", "hunter2");
    /// ```
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self {
            user: Some(user.into()).filter(|user| !user.is_empty()),
            password: Some(password.into()),
        }
    }
}

impl fmt::Debug for Credentials {
    // The user is left out too, because some services put a token there.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

pub(crate) type ProviderResult = Result<Credentials, Box<dyn std::error::Error + Send + Sync>>;

/// The user's function that gives the credentials for a new connection.
pub(crate) struct Provider(AssertUnwindSafe<Arc<ProviderFn>>);

type ProviderFn = dyn Fn() -> BoxFuture<'static, ProviderResult> + Send + Sync;

impl Provider {
    pub(crate) fn new<F>(function: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ProviderResult> + Send + 'static,
    {
        // The assertion keeps `LockerBuilder` unwind safe. distlock sees none of the function's state.
        Self(AssertUnwindSafe(Arc::new(move || Box::pin(function()))))
    }

    /// The function is not called until the future is polled.
    pub(crate) fn call(&self) -> impl Future<Output = ProviderResult> + Send + use<> {
        let function = self.0.0.clone();
        async move { function().await }
    }
}
