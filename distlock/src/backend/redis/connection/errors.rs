//! What an error reply means.

use redis::{ServerError, Value};

use crate::backend::redis::config::{Endpoint, Login};
use crate::types::error::{Error, ErrorKind};

fn text(refusal: &ServerError) -> String {
    let details = refusal.details().unwrap_or_default();
    // A server that does not know a command repeats its arguments, even a password.
    let details = details.split(", with args").next().unwrap_or_default();
    format!("{} {details}", refusal.code())
}

pub(crate) fn first_refusal(value: &Value) -> Option<&ServerError> {
    match value {
        Value::ServerError(refusal) => Some(refusal),
        Value::Array(values) => values.iter().find_map(first_refusal),
        _ => None,
    }
}

/// Whether the server lacks the command or the user lacks the right, so that waiting cannot help.
pub(crate) fn is_denial(refusal: &ServerError) -> bool {
    // Inside a script, a missing right comes as a plain ERR.
    let denials = [
        "ACL failure",
        "can't run this command",
        "can't access",
        "unknown command",
        "cluster support disabled",
    ];
    let text = text(refusal);
    ["NOAUTH", "WRONGPASS", "NOPERM", "NOPROTO", "DENIED"].contains(&refusal.code())
        || denials.iter().any(|denial| text.contains(denial))
}

/// Whether the server refuses because of a state that it will leave again.
pub(crate) fn is_temporary(refusal: &ServerError) -> bool {
    ["LOADING", "BUSY", "MASTERDOWN", "MISCONF"].contains(&refusal.code())
        || text(refusal).contains("max number")
}

/// What an error reply means to the caller.
pub(crate) fn refused(endpoint: &Endpoint, refusal: &ServerError) -> Error {
    let text = text(refusal);
    let kind = match is_denial(refusal) {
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

pub(crate) fn refused_login(endpoint: &Endpoint, login: &Login, refusal: &ServerError) -> Error {
    let text = text(refusal);
    let hint = match refusal.code() {
        "NOAUTH" if login.password.is_none() => " (the URL has no password)",
        _ => "",
    };
    let kind = if is_temporary(refusal) {
        ErrorKind::Unavailable
    } else {
        ErrorKind::Config
    };
    Error::new(
        kind,
        format!("Redis at {endpoint} refused the login{hint}: {text}"),
    )
}
