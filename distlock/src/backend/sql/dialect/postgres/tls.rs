//! The URL options `sslmode`, `sslrootcert`, `sslcert` and `sslkey`, which follow libpq.

use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::DEFAULT_VERSIONS;

use crate::backend::tls::{Check, FileOption, TlsOptions};
use crate::backend::url::StoreUrl;
use crate::types::error::{Error, Result};

pub(super) fn from_url(store_url: &mut StoreUrl) -> Result<(SslMode, MakeRustlsConnect)> {
    let [mut ca, cert, key] = ["sslrootcert", "sslcert", "sslkey"].map(|name| FileOption {
        name,
        path: store_url.take(name),
    });
    let wants_system_roots = ca.path.take_if(|path| path == "system").is_some();
    let check_of_ca = |without_ca| match ca.path {
        Some(_) => Check::Issuer,
        None => without_ca,
    };
    let (mode, check) = match store_url.take("sslmode").as_deref() {
        Some("disable") => (SslMode::Disable, Check::Nothing),
        Some("verify-full") => (SslMode::Require, Check::Host),
        // Anyone can get a certificate from a public CA, so it proves nothing unless the host name
        // is checked too.
        _ if wants_system_roots => (SslMode::Require, Check::Host),
        Some("verify-ca") => (SslMode::Require, check_of_ca(Check::Host)),
        Some("require") => (SslMode::Require, check_of_ca(Check::Nothing)),
        None | Some("prefer" | "allow") => (SslMode::Prefer, check_of_ca(Check::Nothing)),
        Some(_) => {
            return Err(Error::config(
                "URL option sslmode must be disable, allow, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    let options = TlsOptions {
        ca,
        cert,
        key,
        check,
        name_remedy: "use that name as the host, or sslmode=verify-ca with sslrootcert",
        bundled_roots: &[],
        versions: DEFAULT_VERSIONS.to_vec(),
    };
    Ok((mode, MakeRustlsConnect::new(options.into_config()?)))
}
