//! The TLS options. Each driver has its own, and all of them come down to a mode of MySQL's own client.
//!
//! If several options ask for a mode, the strictest applies. A URL that both turns TLS off and asks for
//! it is refused.

use std::sync::Arc;

use mysql_common::serde_json::{self, json};
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::version::{TLS12, TLS13};
use tokio_rustls::rustls::{DEFAULT_VERSIONS, SupportedProtocolVersion};

use super::parameters::{Parameter, Parameters, conflict, normalize};
use crate::backend::sql::dialect::mysql::protocol::SslMode::{
    self, Disabled, Preferred, Required, VerifyCa, VerifyIdentity,
};
use crate::backend::sql::dialect::mysql::protocol::TlsSettings;
use crate::backend::tls::{Check, FileOption, TlsOptions};
use crate::types::error::{Error, Result};

/// `is_mariadb` says that the scheme is `mariadb`, whose JDBC driver verifies more than MySQL's.
pub(super) fn from_parameters(
    parameters: &mut Parameters,
    is_mariadb: bool,
) -> Result<TlsSettings> {
    let mut ca = parameters.take_path(&["ssl-ca", "ssl-capath", "serverSslCert"])?;
    let mut cert = parameters.take_path(&["ssl-cert"])?;
    let mut key = parameters.take_path(&["ssl-key"])?;
    if let (None, Some(file), None) = (&ca, &cert, &key)
        && is_prisma_ca(file)?
    {
        ca = cert.take().map(|it| Parameter {
            name: "sslcert",
            ..it
        });
    }
    let mut mode = take_mode(parameters, ca.as_ref(), is_mariadb)?;
    let may_use_system_roots = parameters.take_flag(&["fallbackToSystemTrustStore"])?;
    if mode >= VerifyCa && ca.is_none() {
        if may_use_system_roots == Some(false) {
            return Err(Error::config(
                "with fallbackToSystemTrustStore=false no certificate is trusted; add ssl-ca",
            ));
        }
        // Anyone can get a certificate from a public CA, so only its name proves anything.
        mode = VerifyIdentity;
    }

    // MySQL's own client accepts these combinations too.
    let unused = [
        ca.take_if(|_| mode < VerifyCa),
        cert.take_if(|_| mode == Disabled),
        key.take_if(|_| mode == Disabled),
    ];
    let unused_options = Vec::from_iter(unused.iter().flatten().map(|option| option.name));
    for option in &unused_options {
        tracing::warn!(
            "URL option {option} has no effect, because the MySQL server is not verified; \
             set ssl-mode to VERIFY_CA or VERIFY_IDENTITY"
        );
    }

    let has_client_certificate = cert.is_some();
    let options = TlsOptions {
        ca: file_option(ca, "ssl-ca"),
        cert: file_option(cert, "ssl-cert"),
        key: file_option(key, "ssl-key"),
        check: match mode {
            Disabled | Preferred | Required => Check::Nothing,
            VerifyCa => Check::Issuer,
            VerifyIdentity => Check::Host,
        },
        name_remedy: "make that name the URL's host, or use ssl-mode=VERIFY_CA with your own CA \
                      as ssl-ca",
        bundled_roots: webpki_roots::TLS_SERVER_ROOTS,
        versions: take_versions(parameters)?,
    };
    let mut config = options.into_config()?;
    // Connections are few and last long, so each has its certificate checked.
    config.resumption = Resumption::disabled();
    Ok(TlsSettings {
        mode,
        connector: Arc::new(config).into(),
        has_client_certificate,
        unused_options,
    })
}

/// `sslcert` is the client's certificate in sqlx, and the CA in Prisma. Only the first has a key.
fn is_prisma_ca(file: &Parameter) -> Result<bool> {
    Ok(file.spelling == "sslcert"
        && !String::from_utf8_lossy(&file.read_file()?).contains("PRIVATE KEY"))
}

fn file_option(option: Option<Parameter>, default_name: &'static str) -> FileOption {
    FileOption {
        name: option.as_ref().map_or(default_name, |it| it.name),
        path: option.map(|it| it.value),
    }
}

fn take_mode(
    parameters: &mut Parameters,
    ca: Option<&Parameter>,
    is_mariadb: bool,
) -> Result<SslMode> {
    // Each of these options names a mode outright.
    let mut asked = Vec::new();
    for name in ["ssl-mode", "sslaccept", "tls"] {
        if let Some(option) = parameters.take(&[name])? {
            asked.push((parse_mode(&option)?, option.spelling));
        }
    }
    let mut use_ssl = parameters.take_flag(&["useSSL"])?.map(|it| (it, "useSSL"));
    if let Some(option) = parameters.take(&["ssl"])? {
        match (option.flag(), use_ssl) {
            (None, _) => asked.push((parse_json_mode(&option)?, option.spelling)),
            (Some(flag), Some((other, name))) if flag != other => {
                return Err(conflict("ssl", name));
            }
            (Some(flag), _) => use_ssl = Some((flag, "ssl")),
        }
    }
    if parameters.take_flag(&["skip-ssl"])? == Some(true) {
        asked.push((Disabled, "skip-ssl".to_owned()));
    }
    let is_named = !asked.is_empty();

    let require = parameters.take_flag(&["requireSSL"])?;
    let verify_ca = parameters.take_flag(&["verifyServerCertificate"])?;
    let verify_identity = parameters.take_flag(&["ssl-verify-server-cert"])?;
    let trust = parameters.take_flag(&["trustServerCertificate"])?;
    let skip_name = parameters.take_flag(&["disableSslHostnameVerification"])?;
    for (flag, mode, name) in [
        (require, Required, "requireSSL"),
        (verify_ca, VerifyCa, "verifyServerCertificate"),
        (verify_identity, VerifyIdentity, "ssl-verify-server-cert"),
    ] {
        asked.extend((flag == Some(true)).then(|| (mode, name.to_owned())));
    }

    // This is the mode that `useSSL=true` or a CA file stands for. MySQL's clients verify only the
    // issuer, and only with a CA file. MariaDB's driver and Prisma verify the name too.
    let skips_verification =
        [trust.map(|it| !it), verify_ca, verify_identity].contains(&Some(false));
    let verifies_name = match ca {
        Some(ca) => {
            matches!(ca.name, "serverSslCert" | "sslcert") || (is_mariadb && use_ssl.is_some())
        }
        None => is_mariadb,
    } || trust.or(skip_name).is_some();
    let implied = match (verifies_name, ca) {
        _ if skips_verification && require == Some(false) => Preferred,
        _ if skips_verification => Required,
        (true, _) if skip_name != Some(true) => VerifyIdentity,
        (true, _) | (false, Some(_)) => VerifyCa,
        (false, None) if require == Some(false) => Preferred,
        (false, None) => Required,
    };
    match use_ssl {
        // As in Connector/J, a mode that is named overrides `useSSL=false`.
        Some((false, _)) if is_named => {}
        Some((false, name)) => asked.push((Disabled, name.to_owned())),
        Some((true, name)) if is_named => asked.push((implied.min(Required), name.to_owned())),
        Some((true, name)) => asked.push((implied, name.to_owned())),
        None if is_named => {}
        None => asked.extend(ca.map(|ca| (implied, ca.spelling.clone()))),
    }

    asked.sort();
    match (asked.first(), asked.last()) {
        (Some((Disabled, off)), Some((mode, on))) if *mode >= Required => Err(conflict(off, on)),
        (Some((Disabled, _)), _) => Ok(Disabled),
        (_, strictest) => {
            let least = if trust == Some(false) {
                VerifyCa
            } else {
                Preferred
            };
            Ok(strictest.map_or(least, |(mode, _)| least.max(*mode)))
        }
    }
}

fn parse_mode(option: &Parameter) -> Result<SslMode> {
    Ok(match (option.name, &*normalize(&option.value)) {
        ("sslaccept", "strict") => VerifyIdentity,
        ("sslaccept", "acceptinvalidcerts") => Required,
        ("sslaccept", _) => return Err(option.must_be("strict or accept_invalid_certs")),
        (_, "disabled" | "disable" | "false" | "0") => Disabled,
        (_, "preferred" | "prefer") => Preferred,
        (_, "required" | "require" | "trust" | "skipverify") => Required,
        (_, "verifyca") => VerifyCa,
        (_, "verifyidentity" | "verifyfull" | "true" | "1") => VerifyIdentity,
        _ => {
            return Err(
                option.must_be("DISABLED, PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY")
            );
        }
    })
}

/// Reads the value of `ssl` that PlanetScale gives for Node.js.
fn parse_json_mode(option: &Parameter) -> Result<SslMode> {
    match serde_json::from_str::<serde_json::Value>(&option.value) {
        Ok(it) if it == json!({"rejectUnauthorized": true}) || it == json!({}) => {
            Ok(VerifyIdentity)
        }
        Ok(it) if it == json!({"rejectUnauthorized": false}) => Ok(Required),
        _ => Err(option.must_be(
            r#"true, false or {"rejectUnauthorized":true}; for more, use ssl-mode and ssl-ca"#,
        )),
    }
}

fn take_versions(parameters: &mut Parameters) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let names = [
        "tlsVersions",
        "tls-version",
        "enabledTLSProtocols",
        "enabledSslProtocolSuites",
    ];
    let Some(option) = parameters.take(&names)? else {
        return Ok(DEFAULT_VERSIONS.to_vec());
    };
    let invalid = || option.must_be("a list of TLS versions that includes TLSv1.2 or TLSv1.3");
    let mut versions = Vec::new();
    for item in option.items() {
        match &*item.to_lowercase() {
            "tlsv1.3" => versions.push(&TLS13),
            "tlsv1.2" => versions.push(&TLS12),
            // The list says what is allowed, so it is no harm that these are never used.
            "tlsv1" | "tlsv1.0" | "tlsv1.1" => {}
            _ => return Err(invalid()),
        }
    }
    match versions.is_empty() {
        true => Err(invalid()),
        false => Ok(versions),
    }
}
