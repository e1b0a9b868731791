//! Where and how to connect.

use std::time::Duration;

use aws_lc_rs::rsa::PublicEncryptingKey;
use tokio_rustls::TlsConnector;

pub(crate) struct Settings {
    /// With a `socket`, it is only the name that the server's certificate must have.
    pub(crate) host: String,
    pub(crate) port: u16,
    /// The path of a Unix socket, which is used in place of TCP.
    pub(crate) socket: Option<String>,
    pub(crate) database: Option<String>,
    /// The limit on everything before the login.
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) tls: TlsSettings,
    pub(crate) auth: AuthSettings,
}

/// The modes of MySQL's own client, from the weakest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disabled,
    Preferred,
    Required,
    VerifyCa,
    VerifyIdentity,
}

pub(crate) struct TlsSettings {
    pub(crate) mode: SslMode,
    pub(crate) connector: TlsConnector,
    pub(crate) has_client_certificate: bool,
    /// The URL options that name a file which `mode` does not use.
    pub(crate) unused_options: Vec<&'static str>,
}

pub(crate) struct AuthSettings {
    /// The plugins that the URL has not ruled out.
    pub(crate) plugins: Vec<Plugin>,
    /// Whether `mysql_clear_password` may also be used with a server that TLS has not verified.
    pub(crate) is_cleartext_enabled: bool,
    /// The server's RSA key, which encrypts the password where there is no TLS.
    pub(crate) public_key: Option<PublicEncryptingKey>,
    /// Whether the server may be asked for that key.
    pub(crate) may_request_public_key: bool,
}

/// The authentication plugins that this client has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Plugin {
    Native,
    CachingSha2,
    Sha256,
    Cleartext,
}

impl Plugin {
    pub(crate) const ALL: [Self; 4] = [
        Self::Native,
        Self::CachingSha2,
        Self::Sha256,
        Self::Cleartext,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Native => "mysql_native_password",
            Self::CachingSha2 => "caching_sha2_password",
            Self::Sha256 => "sha256_password",
            Self::Cleartext => "mysql_clear_password",
        }
    }

    pub(super) fn named(name: &[u8]) -> Option<Self> {
        (Self::ALL.into_iter()).find(|plugin| plugin.name().as_bytes() == name)
    }
}
