//! `ssl-mode` and its companions, with the meanings that MySQL's own client gives them.

use mysql_async::{ClientIdentity, SslOpts};
use tokio_rustls::rustls::crypto::aws_lc_rs;

use crate::backend::url::StoreUrl;
use crate::types::error::{Error, Result};

pub(crate) struct Tls {
    pub(crate) options: Option<SslOpts>,
    /// Whether a server without TLS will do.
    pub(crate) is_optional: bool,
}

/// Drivers spell `ssl-ca` as `sslca` too.
fn take(store_url: &mut StoreUrl, name: &str) -> Option<String> {
    let value = store_url.take(name);
    value.or_else(|| store_url.take(&name.replace('-', "")))
}

fn read(store_url: &mut StoreUrl, name: &str) -> Result<Option<Vec<u8>>> {
    let read = |path| {
        let message = format!("cannot read the file {path:?} of URL option {name}");
        std::fs::read(path).map_err(|cause| Error::config(message).with_source(cause))
    };
    take(store_url, name).map(read).transpose()
}

pub(crate) fn of(store_url: &mut StoreUrl) -> Result<Tls> {
    let mut options = SslOpts::default();
    let ca = read(store_url, "ssl-ca")?;
    let default = if ca.is_some() {
        "verify_ca"
    } else {
        "preferred"
    };
    if let Some(ca) = ca {
        options = (options.with_root_certs(vec![ca.into()])).with_disable_built_in_roots(true);
    }
    match (read(store_url, "ssl-cert")?, read(store_url, "ssl-key")?) {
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
    let mode = take(store_url, "ssl-mode").map(|mode| mode.to_lowercase().replace('-', "_"));
    let mode = mode.as_deref().unwrap_or(default);
    let options = match mode {
        "disabled" => None,
        "preferred" | "required" => Some(options.with_danger_accept_invalid_certs(true)),
        "verify_ca" => Some(options.with_danger_skip_domain_validation(true)),
        "verify_identity" => Some(options),
        _ => {
            return Err(Error::config(
                "URL option ssl-mode must be DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY",
            ));
        }
    };
    if options.is_some() {
        // The driver takes the process's default provider, and panics if it has two to choose from.
        // This fails, and changes nothing, if the program has chosen one.
        let _ = aws_lc_rs::default_provider().install_default();
    }
    Ok(Tls {
        options,
        is_optional: mode == "preferred",
    })
}
