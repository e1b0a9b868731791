//! A TLS client's settings: the system's roots or a private CA, and optionally a certificate.

use std::sync::Arc;

use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::url::StoreUrl;
use crate::types::error::{Error, Result};

pub(super) struct Settings {
    pub(super) config: ClientConfig,
    /// The private CA, if the URL names one.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub(super) ca: Option<Arc<RootCertStore>>,
}

/// Takes the three options that name the PEM files of the CA, the certificate and its key.
pub(super) fn settings(store_url: &mut StoreUrl, [ca, cert, key]: [&str; 3]) -> Result<Settings> {
    // As libpq spells the default.
    let ca_path = store_url.take(ca).filter(|path| path != "system");
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &ca_path {
        Some(path) => certificates(ca, path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let roots = Arc::new(roots);
    let unusable = |cause| Error::config("TLS cannot be set up").with_source(cause);
    // Named here, because rustls panics if the program has chosen no default provider.
    let config =
        ClientConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .with_root_certificates(roots.clone());
    let config = match (store_url.take(cert), store_url.take(key)) {
        (None, None) => config.with_no_client_auth(),
        (Some(cert_path), Some(key_path)) => {
            let secret = PrivateKeyDer::from_pem_file(&key_path)
                .map_err(|cause| unreadable(key, &key_path).with_source(cause))?;
            config
                .with_client_auth_cert(certificates(cert, &cert_path)?, secret)
                .map_err(unusable)?
        }
        _ => {
            let message = format!("the URL options {cert} and {key} go together");
            return Err(Error::config(message));
        }
    };
    let ca = ca_path.map(|_| roots);
    Ok(Settings { config, ca })
}

fn certificates(option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(Error::config(format!(
            "the file {path:?} of URL option {option} holds no PEM certificate"
        ))),
        found => found.map_err(|cause| unreadable(option, path).with_source(cause)),
    }
}

fn unreadable(option: &str, path: &str) -> Error {
    Error::config(format!(
        "cannot read the file {path:?} of URL option {option}"
    ))
}
