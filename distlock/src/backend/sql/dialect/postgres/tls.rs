//! The URL options `sslmode`, `sslrootcert`, `sslcert` and `sslkey`, which follow libpq.

use std::sync::Arc;

use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::verify_server_cert_signed_by_trust_anchor;
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{self, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::backend::tls::{Settings, settings};
use crate::backend::url::StoreUrl;
use crate::types::error::{Error, Result};

pub(super) fn from_url(store_url: &mut StoreUrl) -> Result<(SslMode, MakeRustlsConnect)> {
    let wants_system_roots = store_url.has("sslrootcert", "system");
    let Settings { mut config, ca } = settings(store_url, ["sslrootcert", "sslcert", "sslkey"])?;
    let (mode, checks_name) = match store_url.take("sslmode").as_deref() {
        Some("disable") => (SslMode::Disable, false),
        Some("verify-full") => (SslMode::Require, true),
        // Anyone can get a certificate from a public CA, so it proves nothing unless the host name
        // is checked too.
        _ if wants_system_roots => (SslMode::Require, true),
        Some("verify-ca") => (SslMode::Require, ca.is_none()),
        Some("require") => (SslMode::Require, false),
        None | Some("prefer" | "allow") => (SslMode::Prefer, false),
        Some(_) => {
            return Err(Error::config(
                "URL option sslmode must be disable, allow, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    if !checks_name {
        let algorithms = config.crypto_provider().signature_verification_algorithms;
        let verifier = Arc::new(AnyNameVerifier { ca, algorithms });
        config.dangerous().set_certificate_verifier(verifier);
    }
    Ok((mode, MakeRustlsConnect::new(config)))
}

/// Verifies a certificate without checking its host name. With a CA, the certificate must be signed
/// by that CA. Without one, every certificate is accepted.
#[derive(Debug)]
struct AnyNameVerifier {
    ca: Option<Arc<RootCertStore>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyNameVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(ca) = &self.ca {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                ca,
                chain,
                now,
                self.algorithms.all,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
