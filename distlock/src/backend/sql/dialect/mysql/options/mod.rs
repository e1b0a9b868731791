//! Reads a URL as the users of sqlx, JDBC, Prisma and MySQL's own client write it. Each option is
//! honoured, ignored because it cannot matter to a lock, or refused. docs/mysql.md lists them.
//!
//! This file reads the server's address and the user. `tls.rs` and `auth.rs` read their own options,
//! and `unused.rs` judges the rest.

mod auth;
mod parameters;
#[cfg(test)]
mod tests;
mod tls;
mod unused;

use std::time::Duration;

use self::parameters::Parameters;
use super::protocol::Settings;
use crate::backend::login::Login;
use crate::backend::sql::dialect::separators::check_has_no_password;
use crate::backend::url::{StoreUrl, host};
use crate::types::credentials::{Credentials, Provider};
use crate::types::error::{Error, Result};

const DEFAULT_PORT: u16 = 3306;

/// Why there is no failover or load balancing.
const ONE_SERVER: &str = "each server has its own named locks, so clients that choose different \
    servers would hold the same lock; name only the primary, or an address that always leads to it";

/// Takes all the options of the URL.
pub(super) fn from_url(
    store_url: &mut StoreUrl,
    provider: Option<Provider>,
    request_timeout: Duration,
) -> Result<(Settings, Login)> {
    check_one_host(store_url)?;
    let password_file = store_url.take("password_file");
    let mut parameters = Parameters::new(store_url.take_rest())?;
    let in_url = store_url.credentials()?;
    let credentials = Credentials {
        user: parameters.take_or(&["user", "username"], in_url.user)?,
        password: parameters.take_or(&["password", "password1"], in_url.password)?,
    };
    let login = Login::new(credentials, password_file, provider, request_timeout)?;

    let socket = parameters.take(&["socket", "localSocket", "unix_socket"])?;
    let socket = socket.map(|socket| without_parentheses(&socket.value).to_owned());
    check_protocol(&mut parameters, socket.is_some())?;
    let url = &store_url.url;
    let host = parameters.take_or(&["host"], url.host().map(|_| host(url)).transpose()?)?;
    // JDBC's default is `localhost`, but a URL that lacks its host by mistake would then give each
    // machine its own locks.
    let host = (host.or_else(|| socket.as_ref().map(|_| "localhost".to_owned())))
        .ok_or_else(|| Error::config("the URL names no host; add one, or the option socket"))?;
    let port = parameters.take_or(&["port"], url.port().map(|port| port.to_string()))?;
    let port = (port.map_or(Ok(DEFAULT_PORT), |port| port.parse()))
        .map_err(|_| Error::config("URL option port must be a number up to 65535"))?;
    let path = store_url.trimmed_path()?;
    check_has_no_password("the URL's database", &path)?;
    let database = parameters.take_or(&["database", "dbname"], Some(path))?;

    let settings = Settings {
        host,
        port,
        socket,
        database,
        connect_timeout: connect_timeout(&mut parameters)?,
        tls: tls::from_parameters(&mut parameters, url.scheme() == "mariadb")?,
        auth: auth::from_parameters(&mut parameters)?,
    };
    unused::check(parameters)?;
    Ok((settings, login))
}

/// Refuses JDBC's ways of naming servers. They can include a password, so no error repeats them.
fn check_one_host(store_url: &StoreUrl) -> Result<()> {
    let problem = if store_url.url.cannot_be_a_base() {
        "mysql:// takes one host, and no mode such as loadbalance, replication or aurora"
    } else if store_url.url.host_str().is_some_and(|it| it.contains('(')) {
        return Err(Error::config(
            "mysql:// takes no host in parentheses; write mysql://host:port/database?name=value",
        ));
    } else if store_url.hosts.len() > 1 {
        "mysql:// takes one host"
    } else {
        return check_has_no_password("the URL's host", store_url.url.host_str().unwrap_or(""));
    };
    Err(Error::config(problem).with_note(ONE_SERVER))
}

/// The option `socket` alone chooses the protocol, so `protocol` must agree with it.
fn check_protocol(parameters: &mut Parameters, has_socket: bool) -> Result<()> {
    let in_use = if has_socket { "socket" } else { "tcp" };
    match parameters.take(&["protocol"])? {
        Some(protocol) if !protocol.value.eq_ignore_ascii_case(in_use) => {
            Err(protocol.must_be("socket if the URL has the option socket, and otherwise tcp"))
        }
        _ => Ok(()),
    }
}

/// Prisma allows the path of a socket in parentheses.
fn without_parentheses(path: &str) -> &str {
    let inner = path.strip_prefix('(').and_then(|it| it.strip_suffix(')'));
    inner.unwrap_or(path)
}

/// JDBC's `connectTimeout` is in milliseconds, and the others' `connect_timeout` is in seconds. For
/// all of them, 0 means no limit.
fn connect_timeout(parameters: &mut Parameters) -> Result<Option<Duration>> {
    let Some(timeout) = parameters.take(&["connectTimeout"])? else {
        return Ok(None);
    };
    let (unit, unit_name) = match timeout.spelling.contains(['_', '-']) {
        true => (Duration::from_secs(1), "seconds"),
        false => (Duration::from_millis(1), "milliseconds"),
    };
    let count = timeout.value.parse::<u32>();
    let count = count.map_err(|_| timeout.must_be(&format!("a number of {unit_name}")))?;
    Ok((count > 0).then(|| unit * count))
}
