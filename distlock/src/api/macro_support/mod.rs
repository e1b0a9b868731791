//! What `#[distributed_lock]` expands to, and what the `distlock` program needs.
//!
//! It is exported as `__private`, and is not part of the public interface. It may change in any
//! release, because the macro crate and the program depend on one exact version of this crate.

mod checks;
mod errors;
mod keys;
mod release_on_err;
mod run;

pub use self::checks::{Copyable, Detachable, Returned, copyable, detachable};
pub use self::errors::{CarriesError, recover};
pub use self::keys::{Items, Key, KeyList, KeyPart, Keys, NoRequest, for_each};
pub use self::release_on_err::{Fallible, has_failed, release_on_err, release_on_err_blocking};
pub use self::run::{run, run_blocking, run_detached};
pub use crate::types::diagnostic::Diagnostic;
use crate::{Error, Locker};

/// Gives the type checker a `T` in code that never runs.
pub fn stand_in<T>() -> T {
    unreachable!("only called under `if false`, or beside a compile error")
}

/// The store's settings that matter to locks, for `distlock doctor`.
pub async fn diagnose(locker: &Locker) -> Result<Vec<Diagnostic>, Error> {
    locker.diagnose().await
}
