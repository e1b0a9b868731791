//! A URL, split into what backends need. No error here repeats the URL: it may hold a password.

use percent_encoding::percent_decode_str;
use url::{Host, Url};

use crate::types::error::{Error, Result};

pub(crate) struct StoreUrl {
    /// The URL with its first host only.
    pub(crate) url: Url,
    /// One URL for each host of `scheme://h1,h2/path`.
    pub(crate) hosts: Vec<Url>,
    /// The options that nothing has taken yet.
    options: Vec<(String, String)>,
}

impl StoreUrl {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let Some((scheme, rest)) = text.trim().split_once("://") else {
            return Err(Error::config(
                "the URL has no scheme; write it like redis://127.0.0.1:6379",
            ));
        };
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let is_cut_password = authority.contains(':') && ends_a_login(tail);
        if tail.contains('#') || is_cut_password {
            return Err(Error::config(
                "the URL has a stray `#` or `@`; in a password or an option write \
                 # as %23, / as %2F, ? as %3F and @ as %40",
            ));
        }
        let hosts = hosts
            .split(',')
            .map(|host| Url::parse(&format!("{scheme}://{login}{}{tail}", host.trim())))
            .collect::<Result<Vec<_>, _>>()
            .map_err(|cause| Error::config("the URL is not valid").with_source(cause))?;
        let url = hosts[0].clone();
        let options = parse_options(url.query().unwrap_or_default())?;
        Ok(Self {
            url,
            hosts,
            options,
        })
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<String> {
        let index = self.options.iter().position(|(key, _)| key == name)?;
        Some(self.options.remove(index).1)
    }

    #[cfg(feature = "postgres")]
    pub(crate) fn has(&self, name: &str, value: &str) -> bool {
        (self.options.iter()).any(|option| option.0 == name && option.1 == value)
    }

    /// Refuses whatever option is left, so that a misspelt one is never ignored.
    pub(crate) fn finish(&self) -> Result<()> {
        match self.options.first() {
            None => Ok(()),
            Some((name, _)) => Err(Error::config(format!(
                "unknown URL option {name:?} for {}://",
                self.url.scheme()
            ))),
        }
    }

    /// The user and the password.
    pub(crate) fn login(&self) -> Result<(Option<String>, Option<String>)> {
        let user = Some(self.url.username()).filter(|user| !user.is_empty());
        let password = self.url.password().map(decode).transpose()?;
        Ok((user.map(decode).transpose()?, password))
    }

    /// The path of a URL such as `file:///var/lock/app`.
    pub(crate) fn local_path(&self) -> Result<std::path::PathBuf> {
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

/// Without the brackets of an IPv6 address.
pub(crate) fn host(url: &Url) -> Result<String> {
    match url.host() {
        Some(Host::Ipv6(ip)) => Ok(ip.to_string()),
        Some(host) => decode(&host.to_string()),
        None => Err(Error::config("the URL names no host")),
    }
}

/// Whether an `@` stands where only a password with a bare `/` or `?` would put it.
fn ends_a_login(tail: &str) -> bool {
    tail.split('=').next().is_some_and(|t| t.contains('@'))
}

fn parse_options(query: &str) -> Result<Vec<(String, String)>> {
    let mut options: Vec<(String, String)> = Vec::new();
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        // Not as a form: a `+` in a prefix or a password is a `+`.
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let name = decode(name)?;
        if options.iter().any(|(seen, _)| *seen == name) {
            return Err(Error::config(format!("URL option {name:?} is repeated")));
        }
        options.push((name, decode(value)?));
    }
    Ok(options)
}

pub(crate) fn decode(part: &str) -> Result<String> {
    match percent_decode_str(part).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(Error::config("a %-escape in the URL is not UTF-8")),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DeploymentKind {
    Server,
    Socket,
    Sentinel,
    Cluster,
    Redlock,
}

pub(super) fn wants_tls(scheme: &str) -> bool {
    scheme.starts_with("rediss") || scheme.starts_with("valkeys")
}
