//! Classifies the error replies of a server, and turns them into errors for the caller.

use redis::{ServerError, Value};

use crate::backend::redis::config::Endpoint;
use crate::types::credentials::Credentials;
use crate::types::error::{Error, ErrorKind};

/// The error's code and message, in a form that is safe to show.
fn text(server_error: &ServerError) -> String {
    let details = server_error.details().unwrap_or_default();
    // A server that does not know a command echoes its arguments, which may include a password.
    let details = details.split(", with args").next().unwrap_or_default();
    format!("{} {details}", server_error.code())
}

/// The first error in `value`, which may be an array of replies.
pub(crate) fn first_server_error(value: &Value) -> Option<&ServerError> {
    match value {
        Value::ServerError(server_error) => Some(server_error),
        Value::Array(values) => values.iter().find_map(first_server_error),
        _ => None,
    }
}

/// Whether the server lacks the command or the user lacks a permission, so that no retry can help.
pub(super) fn is_denial(server_error: &ServerError) -> bool {
    // Inside a script, a missing permission is reported as a plain `ERR`.
    let denials = [
        "ACL failure",
        "can't run this command",
        "can't access",
        "unknown command",
        "cluster support disabled",
    ];
    let text = text(server_error);
    ["NOAUTH", "WRONGPASS", "NOPERM", "NOPROTO", "DENIED"].contains(&server_error.code())
        || denials.iter().any(|denial| text.contains(denial))
}

/// Whether the error comes from a state that the server will leave again, such as loading its data.
pub(super) fn is_temporary(server_error: &ServerError) -> bool {
    ["LOADING", "BUSY", "MASTERDOWN", "MISCONF"].contains(&server_error.code())
        || text(server_error).contains("max number")
}

/// The caller's error for a command that failed. It is `Config` for a denial, else `Unavailable`.
pub(crate) fn command_error(endpoint: &Endpoint, server_error: &ServerError) -> Error {
    let text = text(server_error);
    let kind = match is_denial(server_error) {
        true => ErrorKind::Config,
        false => ErrorKind::Unavailable,
    };
    let is_about_lua = kind == ErrorKind::Config
        && ["'eval", "`eval"]
            .iter()
            .any(|name| text.to_lowercase().contains(name));
    let hint = if is_about_lua {
        " (without Lua, add scripts=off to the URL)"
    } else {
        ""
    };
    Error::new(kind, format!("Redis at {endpoint} refused{hint}: {text}"))
}

/// The caller's error for a login that failed. It is `Config` unless the cause is temporary.
pub(super) fn login_error(
    endpoint: &Endpoint,
    options: &Credentials,
    server_error: &ServerError,
) -> Error {
    let text = text(server_error);
    let hint = match server_error.code() {
        "NOAUTH" if options.password.is_none() => " (the URL has no password)",
        _ => "",
    };
    let kind = if is_temporary(server_error) {
        ErrorKind::Unavailable
    } else {
        ErrorKind::Config
    };
    Error::new(
        kind,
        format!("Redis at {endpoint} refused the login{hint}: {text}"),
    )
}
