//! The `Locker` that the attribute uses unless it names another.

use once_cell::sync::OnceCell;

use super::Locker;
use crate::types::error::Error;

static GLOBAL: OnceCell<Locker> = OnceCell::new();

/// Sets the [`Locker`] that the attribute uses. Call it once, at start-up.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// distlock::set_global(distlock::Locker::connect("memory://").await?)?;
/// # assert!(distlock::global().is_ok());
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// `Config` if there is a global `Locker` already. That is also so if an earlier lock has created
/// one from `DISTLOCK_URL`.
pub fn set_global(locker: Locker) -> Result<(), Error> {
    GLOBAL.set(locker).map_err(|_| {
        Error::config("the global Locker is already set; call set_global once, before any lock")
    })
}

/// The [`Locker`] that the attribute uses: the one given to [`set_global`], or else one for the
/// URL in `DISTLOCK_URL`, which connects at its first lock.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// # distlock::set_global(distlock::Locker::connect("memory://").await?)?;
/// distlock::global()?.shutdown().await;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// `Config` if there is neither, or the URL is wrong. There is no fallback to a local lock.
pub fn global() -> Result<&'static Locker, Error> {
    GLOBAL.get_or_try_init(|| {
        let url = std::env::var("DISTLOCK_URL").ok();
        let url = url.filter(|url| !url.trim().is_empty()).ok_or_else(|| {
            Error::config(
                "no Locker is set: call distlock::set_global at start-up, \
                 or set DISTLOCK_URL to a URL such as redis://127.0.0.1:6379",
            )
        })?;
        Locker::builder(url).connect_lazy().map_err(|cause| {
            Error::new(cause.kind(), "DISTLOCK_URL cannot be used").with_source(cause)
        })
    })
}

/// The global `Locker`, if there is one already.
pub(super) fn existing_global() -> Option<&'static Locker> {
    GLOBAL.get()
}
