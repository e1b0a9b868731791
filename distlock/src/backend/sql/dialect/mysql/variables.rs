//! Reads the values of server variables.

use crate::types::error::{Error, Result};

/// Whether a server variable such as `read_only` is off. It is usually 0 or 1. From MariaDB 12,
/// `read_only` is an enum whose names all equal 0 in SQL, so the text is compared here instead.
pub(super) fn is_off(value: Option<&str>) -> bool {
    matches!(value, Some("0" | "OFF" | "FALSE"))
}

/// Fails unless both variables are off.
pub(super) fn check_writable(
    read_only: Option<&str>,
    innodb_read_only: Option<&str>,
) -> Result<()> {
    match is_off(read_only) && is_off(innodb_read_only) {
        true => Ok(()),
        false => Err(Error::unavailable(
            "this MySQL server is read-only, so it may be a replica; locks need the primary",
        )),
    }
}
