//! Parses a store's URL into its hosts, credentials and options.
//!
//! The `url` crate does not accept a list of hosts, as in `scheme://h1,h2/path`. So the list is
//! split here, and that crate parses one URL for each host.
//!
//! No error message repeats the URL, because it may contain a password.

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::types::credentials::Credentials;
use crate::types::error::{Error, Result};

/// Stands for a host that a PostgreSQL URL leaves out, as in `postgres://user@:5433/db`. The `url`
/// crate accepts neither a user nor a port without a host.
const OMITTED_HOST: &str = "%00";

/// A parsed URL. A store removes each option that it knows with [`Self::take`], and then calls
/// [`Self::finish`] to reject the rest.
pub(super) struct StoreUrl {
    /// The URL with its first host only.
    pub(super) url: Url,
    /// One URL for each host of `scheme://h1,h2/path`. It is never empty.
    pub(super) hosts: Vec<Url>,
    /// Whether the URL began with `jdbc:`.
    #[cfg(feature = "postgres")]
    pub(super) is_jdbc: bool,
    /// The names and values of the options that have not been taken yet, with %-escapes decoded. Only
    /// a PostgreSQL URL can have a name twice.
    options: Vec<(String, String)>,
}

impl StoreUrl {
    pub(super) fn parse(text: &str) -> Result<Self> {
        // A JDBC URL is an ordinary one with this prefix.
        let ordinary = text.trim().trim_start_matches("jdbc:");
        let Some((scheme, rest)) = ordinary.split_once("://") else {
            return Err(Error::config(
                "the URL has no scheme; write it like redis://127.0.0.1:6379",
            ));
        };
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        // An unescaped `/` or `?` in a password ends the authority early, and the user's name would
        // then be taken for the host.
        let has_split_password = authority.contains(':') && has_misplaced_at_sign(tail);
        if tail.contains('#') || has_split_password {
            return Err(Error::config(
                "the URL has a stray `#` or `@`; in a password or an option write \
                 # as %23, / as %2F, ? as %3F and @ as %40",
            ));
        }
        // libpq lets a URL leave out a host and repeat an option.
        let is_libpq = matches!(&*scheme.to_ascii_lowercase(), "postgres" | "postgresql");
        let with_host = |host: &str| {
            let is_omitted = is_libpq && (host.is_empty() || host.starts_with(':'));
            let filler = if is_omitted { OMITTED_HOST } else { "" };
            Url::parse(&format!("{scheme}://{credentials}{filler}{host}{tail}"))
        };
        let hosts = hosts
            .split(',')
            .map(|host| with_host(host.trim()))
            .collect::<Result<Vec<_>, _>>()
            .map_err(|cause| Error::config("the URL is not valid").with_source(cause))?;
        let url = hosts[0].clone();
        let options = parse_options(url.query().unwrap_or_default(), is_libpq)?;
        Ok(Self {
            url,
            hosts,
            #[cfg(feature = "postgres")]
            is_jdbc: text.trim().starts_with("jdbc:"),
            options,
        })
    }

    /// Removes the option `name`, and returns its value.
    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        let index = self.options.iter().position(|(key, _)| key == name)?;
        Some(self.options.remove(index).1)
    }

    /// The last value of the option `name`, which stays in the URL.
    #[cfg(feature = "postgres")]
    pub(super) fn last_value(&self, name: &str) -> Option<&str> {
        let (_, value) = self.options.iter().rfind(|(key, _)| key == name)?;
        Some(value)
    }

    /// Removes the option `name`, whose value must be `on` or `off`.
    pub(super) fn take_switch(&mut self, name: &str) -> Result<Option<bool>> {
        let parse = |value: String| match &*value {
            "on" => Ok(true),
            "off" => Ok(false),
            _ => Err(Error::config(format!(
                "URL option {name} must be on or off"
            ))),
        };
        self.take(name).map(parse).transpose()
    }

    /// Removes all the options that are left, and returns their names and values in order.
    #[cfg(any(feature = "mysql", feature = "postgres"))]
    pub(super) fn take_rest(&mut self) -> Vec<(String, String)> {
        std::mem::take(&mut self.options)
    }

    /// Fails if any option has not been taken, so that a misspelt one is never ignored.
    pub(super) fn finish(&self) -> Result<()> {
        match self.options.first() {
            None => Ok(()),
            Some((name, _)) => Err(Error::config(format!(
                "unknown URL option {name:?} for {}://",
                self.url.scheme()
            ))),
        }
    }

    /// The user and the password, with %-escapes decoded.
    pub(super) fn credentials(&self) -> Result<Credentials> {
        let user = Some(self.url.username()).filter(|user| !user.is_empty());
        Ok(Credentials {
            user: user.map(decode).transpose()?,
            password: self.url.password().map(decode).transpose()?,
        })
    }

    /// The decoded path without its outer slashes, such as the name of a database. It may be empty.
    #[cfg(any(
        feature = "etcd",
        feature = "mysql",
        feature = "postgres",
        feature = "zookeeper"
    ))]
    pub(super) fn trimmed_path(&self) -> Result<String> {
        decode(self.url.path().trim_matches('/'))
    }

    /// The path of a URL such as `file:///var/lock/app`. The root directory is not accepted.
    pub(super) fn local_path(&self) -> Result<std::path::PathBuf> {
        let path = self.url.to_file_path().ok();
        path.filter(|path| path.parent().is_some() && self.hosts.len() == 1)
            .ok_or_else(|| {
                Error::config(format!(
                    "the URL needs an absolute path, after three slashes: {}:///some/path",
                    self.url.scheme()
                ))
            })
    }
}

/// The URL's host name or IP address. An IPv6 address is returned without its brackets.
pub(super) fn host(url: &Url) -> Result<String> {
    match url.host() {
        Some(Host::Ipv6(ip)) => Ok(ip.to_string()),
        Some(host) => decode(&host.to_string()),
        None => Err(Error::config("the URL names no host")),
    }
}

/// Like [`host`], but a host that the URL leaves out is returned as an empty text.
#[cfg(feature = "postgres")]
pub(super) fn host_or_empty(url: &Url) -> Result<String> {
    match url.host_str() {
        Some(OMITTED_HOST) => Ok(String::new()),
        _ => host(url),
    }
}

/// Whether `tail`, the text after the authority, has an `@` before the value of its first option.
/// That is where the `@` that ends a password lands if the password has an unescaped `/` or `?`.
fn has_misplaced_at_sign(tail: &str) -> bool {
    tail.split('=').next().is_some_and(|t| t.contains('@'))
}

fn parse_options(query: &str, allows_repeats: bool) -> Result<Vec<(String, String)>> {
    let mut options: Vec<(String, String)> = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        // `Url::query_pairs` is not used, because it would turn a `+` in a prefix or a password
        // into a space.
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let name = decode(name)?;
        if !allows_repeats && options.iter().any(|(seen, _)| *seen == name) {
            return Err(Error::config(format!("URL option {name:?} is repeated")));
        }
        options.push((name, decode(value)?));
    }
    Ok(options)
}

/// Decodes the %-escapes in one part of a URL.
pub(super) fn decode(part: &str) -> Result<String> {
    match percent_decode_str(part).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(Error::config("a %-escape in the URL is not UTF-8")),
    }
}

/// The kind of Redis deployment that a URL's scheme names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DeploymentKind {
    /// One server, reached over TCP.
    Server,
    /// One server, reached over a Unix socket.
    Socket,
    /// A primary that is found through Sentinel.
    Sentinel,
    /// A Redis Cluster.
    Cluster,
    /// Independent servers, of which a majority must grant each lock.
    Redlock,
}

/// Whether a Redis scheme, such as `rediss+cluster`, selects TLS.
pub(super) fn wants_tls(scheme: &str) -> bool {
    scheme.starts_with("rediss") || scheme.starts_with("valkeys")
}
