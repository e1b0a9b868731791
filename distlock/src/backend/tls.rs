//! Builds the TLS settings of a Redis or PostgreSQL client from the options of its URL.
//!
//! The client trusts either the system's root certificates or one private CA. It may also present a
//! certificate of its own.

use std::sync::Arc;

use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::url::{StoreUrl, unreadable_file};
use crate::types::error::{Error, Result};

pub(super) struct Settings {
    pub(super) config: ClientConfig,
    /// The private CA, if the URL names one.
    #[cfg_attr(not(feature = "postgres"), expect(dead_code))]
    pub(super) ca: Option<Arc<RootCertStore>>,
}

/// Takes three options from the URL, and reads the PEM files that they name. `ca`, `cert` and `key`
/// are this store's names for the options that give the CA, the client's certificate and its key.
pub(super) fn settings(store_url: &mut StoreUrl, [ca, cert, key]: [&str; 3]) -> Result<Settings> {
    // As in libpq, the value `system` selects the system's roots, which are also the default.
    let ca_path = store_url.take(ca).filter(|path| path != "system");
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &ca_path {
        Some(path) => read_certificates(ca, path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    let roots = Arc::new(roots);
    let setup_error = |cause| Error::config("TLS cannot be set up").with_source(cause);
    // The provider is named here, because rustls can panic if the program has chosen no default.
    let config =
        ClientConfig::builder_with_provider(Arc::new(crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(setup_error)?
            .with_root_certificates(roots.clone());
    let config = match (store_url.take(cert), store_url.take(key)) {
        (None, None) => config.with_no_client_auth(),
        (Some(cert_path), Some(key_path)) => {
            let private_key = PrivateKeyDer::from_pem_file(&key_path)
                .map_err(|cause| unreadable_file(key, &key_path).with_source(cause))?;
            config
                .with_client_auth_cert(read_certificates(cert, &cert_path)?, private_key)
                .map_err(setup_error)?
        }
        _ => {
            let message = format!("the URL options {cert} and {key} go together");
            return Err(Error::config(message));
        }
    };
    let ca = ca_path.map(|_| roots);
    Ok(Settings { config, ca })
}

/// Reads a PEM file that must hold at least one certificate. `option` is only for error messages.
fn read_certificates(option: &str, path: &str) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(Error::config(format!(
            "the file {path:?} of URL option {option} holds no PEM certificate"
        ))),
        found => found.map_err(|cause| unreadable_file(option, path).with_source(cause)),
    }
}
