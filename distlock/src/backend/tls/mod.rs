//! Builds the TLS settings of a client, in the same way for every store that has TLS.
//!
//! A store reads its own URL options into [`TlsOptions`]. `files.rs` reads the certificates and the key,
//! and `verifier.rs` checks the server's certificate, with the help of `chain.rs` and `names.rs`.
//! Redis and etcd have the same options, which `connector.rs` reads.
//! docs/tls.md describes the result for users.

mod chain;
#[cfg(any(feature = "tls", feature = "etcd"))]
mod connector;
mod files;
mod names;
mod verifier;

use std::sync::Arc;

use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::TrustAnchor;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, SupportedProtocolVersion};

#[cfg(any(feature = "tls", feature = "etcd"))]
pub(super) use self::connector::Tls;
use self::verifier::{Verifier, public_key};
use crate::types::error::{Error, Result};

/// A URL option that names a file.
pub(super) struct FileOption {
    /// The option's name, for error messages.
    pub(super) name: &'static str,
    /// It is `None` if the option is not set.
    pub(super) path: Option<String>,
}

pub(super) struct TlsOptions {
    /// A file or a directory of certificates to trust. Without it, the system's roots are trusted.
    pub(super) ca: FileOption,
    /// The client's certificate.
    pub(super) cert: FileOption,
    /// The client's private key. Without it, the key must be in the certificate's file.
    pub(super) key: FileOption,
    pub(super) check: Check,
    /// What a user can do about a certificate for another name, for error messages.
    pub(super) name_remedy: &'static str,
    /// Roots that are trusted together with the system's.
    pub(super) bundled_roots: &'static [TrustAnchor<'static>],
    pub(super) versions: Vec<&'static SupportedProtocolVersion>,
}

/// What the server's certificate must show.
#[derive(Clone, Debug)]
#[allow(dead_code, reason = "no store uses every variant")]
pub(super) enum Check {
    /// Nothing. The connection is encrypted, but anyone could be at its other end.
    Nothing,
    /// That it is trusted, whatever names it has.
    Issuer,
    /// That it is trusted, and is for the host that is connected to.
    Host,
    /// Like `Host`, with two exceptions. If the host is an address, the certificate may be for one of
    /// these names instead. And one that is itself in the CA file needs no name, unless it lists some.
    HostOr(Vec<String>),
    /// That it is trusted, and is for this name.
    Name(String),
}

impl TlsOptions {
    /// Reads the files. It makes no connection.
    pub(super) fn into_config(self) -> Result<ClientConfig> {
        // The provider is named here, because rustls can panic if the program has chosen no default.
        let provider = Arc::new(aws_lc_rs::default_provider());
        let client_certificate = self.client_certificate(&provider)?;
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&self.versions)
            .map_err(setup_error)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self.into_verifier(&provider)?));
        Ok(match client_certificate {
            Some(it) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(it))),
            None => builder.with_no_client_auth(),
        })
    }

    fn into_verifier(self, provider: &CryptoProvider) -> Result<Verifier> {
        let (mut roots, mut ca_file) = (RootCertStore::empty(), Vec::new());
        match &self.ca.path {
            Some(path) => {
                ca_file = files::read_trusted(self.ca.name, path)?;
                // rustls would let any of them issue certificates.
                let cas = ca_file.iter().filter(|it| !chain::is_end_entity(it));
                roots.add_parsable_certificates(cas.cloned());
            }
            None if matches!(self.check, Check::Nothing) => {}
            None => {
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
                roots.extend(self.bundled_roots.iter().cloned());
            }
        }
        Ok(Verifier {
            roots,
            ca_file,
            check: self.check,
            algorithms: provider.signature_verification_algorithms,
            ca_option: self.ca.name,
            name_remedy: self.name_remedy,
        })
    }

    /// rustls has a function for this, but that refuses a certificate of X.509 version 1.
    fn client_certificate(&self, provider: &CryptoProvider) -> Result<Option<CertifiedKey>> {
        let (cert, key) = (self.cert.name, self.key.name);
        let incomplete = || Error::config(format!("the URL options {cert} and {key} go together"));
        let (cert_path, private_key) = match (&self.cert.path, &self.key.path) {
            (None, None) => return Ok(None),
            (None, Some(_)) => return Err(incomplete()),
            (Some(path), Some(key_path)) => (path, files::read_key(key, key_path)?),
            (Some(path), None) => {
                let found = files::read_key(cert, path);
                (path, found.map_err(|it| incomplete().with_source(it))?)
            }
        };
        let chain = files::read_certificates(cert, cert_path)?;
        let signer = (provider.key_provider.load_private_key(private_key)).map_err(|cause| {
            setup_error(cause).with_note("use an RSA key of 2048 bits or more, or a NIST curve")
        })?;
        let certified = chain.first().map(public_key).transpose();
        if (certified.map_err(setup_error)?.zip(signer.public_key())).is_some_and(|(a, b)| a != b) {
            return Err(Error::config(format!(
                "key mismatch: the file of URL option {key} is not the key of that of {cert}"
            )));
        }
        Ok(Some(CertifiedKey::new(chain, signer)))
    }
}

fn setup_error(cause: rustls::Error) -> Error {
    Error::config("TLS cannot be set up").with_source(cause)
}
