//! Refuses a URL whose options are separated wrongly, so that no error shows its password.

use crate::types::error::{Error, Result};

/// After a wrong separator, as in `user=app;password=x`, a password is part of some other value. The
/// server's errors would then repeat it.
pub(super) fn check_has_no_password(place: &str, value: &str) -> Result<()> {
    match value.to_lowercase().contains("password=") {
        false => Ok(()),
        true => Err(Error::config(format!(
            "{place} has `password=` in it; start the options with `?`, and separate them with `&`"
        ))),
    }
}
