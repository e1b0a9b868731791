//! TLS to a Redis or an etcd server, and the URL options that configure it for both.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::DEFAULT_VERSIONS;
use tokio_rustls::rustls::pki_types::ServerName;

use super::{Check, FileOption, TlsOptions};
use crate::backend::url::StoreUrl;
use crate::types::error::{Error, Result};

/// The trusted roots and the client certificate, which all connections of a `Locker` share.
#[derive(Clone)]
pub(in crate::backend) struct Tls {
    connector: TlsConnector,
    /// The name to ask the server for in place of its host, from `tls_name=`.
    server_name: Option<ServerName<'static>>,
    /// It is false with `tls_verify=off`.
    pub(in crate::backend) is_verified: bool,
}

impl Tls {
    /// A server that is reached by its address may also show a certificate for one of `other_names`.
    /// `protocols` are offered to the server by ALPN.
    pub(in crate::backend) fn from_url(
        store_url: &mut StoreUrl,
        other_names: Vec<String>,
        protocols: &[&[u8]],
    ) -> Result<Self> {
        let [mut ca, cert, key] = ["ca", "cert", "key"].map(|name| FileOption {
            name,
            path: store_url.take(name),
        });
        let is_verified = store_url.take_switch("tls_verify")?.unwrap_or(true);
        if !is_verified && ca.path.is_some() {
            return Err(Error::config(
                "URL option ca has no effect with tls_verify=off; remove one of them",
            ));
        }
        // As in libpq, the value `system` selects the system's roots, which are also the default.
        ca.path.take_if(|path| path == "system");

        let name = store_url.take("tls_name").map(|it| it.trim().to_owned());
        let check = match &name {
            Some(name) if name.is_empty() => {
                return Err(Error::config("URL option tls_name is empty"));
            }
            _ if !is_verified => Check::Nothing,
            Some(name) => Check::Name(name.clone()),
            None => Check::HostOr(other_names),
        };
        let options = TlsOptions {
            ca,
            cert,
            key,
            check,
            name_remedy: "put its name in the URL, as the host or as the option tls_name",
            bundled_roots: &[],
            versions: DEFAULT_VERSIONS.to_vec(),
        };
        let mut config = options.into_config()?;
        config.alpn_protocols = protocols.iter().map(|it| it.to_vec()).collect();
        Ok(Self {
            connector: Arc::new(config).into(),
            // A common name need not be a host name, and only a host name can be sent.
            server_name: name.and_then(|name| name.try_into().ok()),
            is_verified,
        })
    }

    /// Runs the TLS handshake with the server at `host`.
    pub(in crate::backend) async fn connect(
        &self,
        host: &str,
        socket: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = match &self.server_name {
            Some(name) => name.clone(),
            None => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
        };
        self.connector.connect(name, socket).await
    }
}
