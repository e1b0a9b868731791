//! Reads an `etcd://` or `etcds://` URL.

use std::time::Duration;

use http::Uri;

use crate::backend::login::Login;
use crate::backend::tls::Tls;
use crate::backend::url::{StoreUrl, host};
use crate::types::credentials::Provider;
use crate::types::error::{Error, Result};

const DEFAULT_PORT: u16 = 2379;

/// How to reach a cluster.
pub(super) struct Config {
    /// There is at least one.
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) tls: Option<Tls>,
    pub(super) login: Login,
    pub(super) request_timeout: Duration,
}

/// The address of one member.
pub(super) struct Endpoint {
    pub(super) host: String,
    pub(super) port: u16,
    /// The scheme, the host and the port, for the head of each request and for error messages.
    pub(super) origin: Uri,
}

impl Config {
    pub(super) fn new(
        mut store_url: StoreUrl,
        provider: Option<Provider>,
        request_timeout: Duration,
    ) -> Result<Self> {
        if !store_url.trimmed_path()?.is_empty() {
            return Err(Error::config(
                "an etcd URL has no path, and its hosts have no http://; write it like \
                 etcd://h1:2379,h2:2379?prefix=/locks/",
            ));
        }
        let tls = match store_url.url.scheme() {
            "etcds" => Some(Tls::from_url(&mut store_url, Vec::new(), &[b"h2"])?),
            _ => refuse_tls_options(&mut store_url).map(|()| None)?,
        };
        let scheme = if tls.is_some() { "https" } else { "http" };
        let endpoints = store_url.hosts.iter().map(|url| {
            let port = url.port().unwrap_or(DEFAULT_PORT);
            let origin = format!("{scheme}://{}:{port}", url.host_str().unwrap_or_default());
            let invalid =
                |cause| Error::config("a host of the URL is not valid").with_source(cause);
            Ok(Endpoint {
                host: host(url)?,
                port,
                origin: origin.parse().map_err(invalid)?,
            })
        });
        let endpoints = endpoints.collect::<Result<_>>()?;
        let file = store_url.take("password_file");
        let login = Login::new(store_url.credentials()?, file, provider, request_timeout)?;
        store_url.finish()?;
        Ok(Self {
            endpoints,
            tls,
            login,
            request_timeout,
        })
    }
}

fn refuse_tls_options(store_url: &mut StoreUrl) -> Result<()> {
    let mut options = ["ca", "cert", "key", "tls_name", "tls_verify"].into_iter();
    match options.find(|name| store_url.take(name).is_some()) {
        Some(name) => Err(Error::config(format!(
            "URL option {name} needs TLS; write etcds:// in place of etcd://"
        ))),
        None => Ok(()),
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let address = self.origin.authority().map_or("", |it| it.as_str());
        write!(f, "etcd at {address}")
    }
}
