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
        "cluster support disabled",
    ];
    let text = text(server_error);
    ["NOAUTH", "WRONGPASS", "NOPERM", "NOPROTO", "DENIED"].contains(&server_error.code())
        || denials.iter().any(|denial| text.contains(denial))
        || is_unknown_command(server_error)
}

/// Older versions of Envoy use the second wording.
pub(super) fn is_unknown_command(server_error: &ServerError) -> bool {
    let text = text(server_error);
    text.contains("unknown command") || text.contains("unsupported command")
}

/// Whether the error starts with a code such as `OOM` or `MOVED`. A proxy's own errors do not.
pub(super) fn has_specific_code(server_error: &ServerError) -> bool {
    let code = server_error.code();
    code != "ERR" && code.bytes().all(|byte| byte.is_ascii_uppercase())
}

/// Whether `reply` may be a proxy's report that its server did not answer. The command can then still run.
pub(super) fn may_still_run(reply: &Value) -> bool {
    first_server_error(reply).is_some_and(|it| !has_specific_code(it) && !is_denial(it))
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
    credentials: &Credentials,
    server_error: &ServerError,
) -> Error {
    let mut text = text(server_error);
    // A proxy may repeat what it was sent. A user with no password may be a password itself.
    let secret = credentials.password.as_ref().or(credentials.user.as_ref());
    if secret.is_some_and(|secret| !secret.is_empty() && text.contains(secret)) {
        text = server_error.code().to_owned();
    }
    let (kind, hint) = match is_temporary(server_error) {
        true => (ErrorKind::Unavailable, ""),
        false if secret.is_none() && server_error.code() == "NOAUTH" => {
            (ErrorKind::Config, " (the URL has no password)")
        }
        false => (ErrorKind::Config, login_hint(credentials)),
    };
    Error::new(
        kind,
        format!("Redis at {endpoint} refused the login{hint}: {text}"),
    )
}

/// redis-cli reads `redis://text@host` as a password, so a user without one is probably that mistake.
pub(super) fn login_hint(credentials: &Credentials) -> &'static str {
    match (&credentials.user, &credentials.password) {
        (Some(_), None) => {
            " (the URL has a user name and no password; a password needs a colon before it, as in \
             redis://:password@host)"
        }
        _ => "",
    }
}
