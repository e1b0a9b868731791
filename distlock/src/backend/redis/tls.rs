//! TLS, with the system's roots or a private CA, and optionally a client certificate.

use std::io;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use crate::address::Address;
use crate::error::{Error, Result};

#[derive(Clone)]
pub(super) struct Tls(TlsConnector);

impl Tls {
    /// Takes the options `ca`, `cert` and `key`, each the path of a PEM file.
    pub(super) fn of(address: &mut Address) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match address.take("ca") {
            Some(path) => certificates("ca", &path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let unusable = |cause| Error::config("TLS cannot be set up").because(cause);
        // Named here, because rustls panics if the program has chosen no default provider.
        let config =
            ClientConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
                .with_safe_default_protocol_versions()
                .map_err(unusable)?
                .with_root_certificates(roots);
        let config = match (address.take("cert"), address.take("key")) {
            (None, None) => config.with_no_client_auth(),
            (Some(cert), Some(key)) => {
                let key = PrivateKeyDer::from_pem_file(&key)
                    .map_err(|e| unreadable("key", &key).because(e))?;
                config
                    .with_client_auth_cert(certificates("cert", &cert)?, key)
                    .map_err(unusable)?
            }
            _ => return Err(Error::config("the URL options cert and key go together")),
        };
        Ok(Self(Arc::new(config).into()))
    }

    pub(super) async fn secure(
        &self,
        host: &str,
        socket: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.0.connect(name, socket).await
    }
}

fn certificates(option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(Error::config(format!(
            "the file {path:?} of URL option {option} holds no PEM certificate"
        ))),
        found => found.map_err(|cause| unreadable(option, path).because(cause)),
    }
}

fn unreadable(option: &str, path: &str) -> Error {
    Error::config(format!(
        "cannot read the file {path:?} of URL option {option}"
    ))
}
