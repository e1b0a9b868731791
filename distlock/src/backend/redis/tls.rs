//! TLS to a Redis server.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::backend::tls::settings;
use crate::backend::url::StoreUrl;
use crate::types::error::Result;

/// The trusted roots and the client certificate, which all connections of a `Locker` share.
#[derive(Clone)]
pub(super) struct Tls(TlsConnector);

impl Tls {
    pub(super) fn from_url(store_url: &mut StoreUrl) -> Result<Self> {
        let config = settings(store_url, ["ca", "cert", "key"])?.config;
        Ok(Self(Arc::new(config).into()))
    }

    /// Runs the TLS handshake. The server's certificate must name `host`.
    pub(super) async fn connect(
        &self,
        host: &str,
        socket: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.0.connect(name, socket).await
    }
}
