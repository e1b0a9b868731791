//! The URL options `ssl-mode`, `ssl-ca`, `ssl-cert` and `ssl-key`, which follow MySQL's own client.

use mysql_async::{ClientIdentity, SslOpts};
use tokio_rustls::rustls::crypto::aws_lc_rs;

use crate::backend::url::{StoreUrl, unreadable_file};
use crate::types::error::{Error, Result};

pub(super) struct Tls {
    /// `None` if TLS is disabled.
    pub(super) options: Option<SslOpts>,
    /// Whether to connect without TLS if the server does not offer it.
    pub(super) is_optional: bool,
}

/// Takes an option that may be written with or without its hyphen, as other drivers allow.
fn take_option(store_url: &mut StoreUrl, name: &str) -> Option<String> {
    let value = store_url.take(name);
    value.or_else(|| store_url.take(&name.replace('-', "")))
}

/// Takes an option, and reads the file that it names.
fn read_file(store_url: &mut StoreUrl, name: &str) -> Result<Option<Vec<u8>>> {
    let read = |path: String| {
        std::fs::read(&path).map_err(|cause| unreadable_file(name, &path).with_source(cause))
    };
    take_option(store_url, name).map(read).transpose()
}

pub(super) fn from_url(store_url: &mut StoreUrl) -> Result<Tls> {
    let mut options = SslOpts::default();
    let ca = read_file(store_url, "ssl-ca")?;
    let default_mode = if ca.is_some() {
        "verify_ca"
    } else {
        "preferred"
    };
    if let Some(ca) = ca {
        options = (options.with_root_certs(vec![ca.into()])).with_disable_built_in_roots(true);
    }
    match (
        read_file(store_url, "ssl-cert")?,
        read_file(store_url, "ssl-key")?,
    ) {
        (None, None) => {}
        (Some(cert), Some(key)) => {
            let identity = ClientIdentity::new(cert.into(), key.into());
            options = options.with_client_identity(Some(identity));
        }
        _ => {
            return Err(Error::config(
                "the URL options ssl-cert and ssl-key go together",
            ));
        }
    }
    let mode = take_option(store_url, "ssl-mode").map(|mode| mode.to_lowercase().replace('-', "_"));
    let mode = mode.as_deref().unwrap_or(default_mode);
    let options = match mode {
        "disabled" => None,
        "preferred" | "required" => Some(options.with_danger_accept_invalid_certs(true)),
        // The host name is still checked. The driver recognises a wrong name by the text of an
        // error, and current versions of rustls word that error differently.
        "verify_ca" => Some(options.with_danger_skip_domain_validation(true)),
        "verify_identity" => Some(options),
        _ => {
            return Err(Error::config(
                "URL option ssl-mode must be DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY",
            ));
        }
    };
    if options.is_some() {
        // The driver uses the process's default crypto provider. It panics if none is installed and
        // two are compiled in. If the program has installed one, this call changes nothing.
        let _ = aws_lc_rs::default_provider().install_default();
    }
    Ok(Tls {
        options,
        is_optional: mode == "preferred",
    })
}
