//! Decides whether to accept a server's certificate.
//!
//! rustls checks it first, by the rules of the public web. Those rules refuse what ordinary `openssl`
//! commands make, although the stores' own clients accept it:
//!
//! | Command | Why rustls refuses its certificate |
//! | --- | --- |
//! | `openssl req -x509` | It is marked as a CA. |
//! | `openssl x509 -req`, before OpenSSL 3.2 | It is of X.509 version 1. |
//! | Either, without `subjectAltName` | Its only name is the common name. |
//!
//! So a certificate that rustls refuses is checked again by `chain.rs` and `names.rs`, but only against
//! the CA file that the user gave, and never against the system's roots.
//!
//! Whatever the [`Check`], the server must prove that it has the private key of its certificate.

use std::sync::Arc;

use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use tokio_rustls::rustls::crypto::{self, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::{
    CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime,
};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
};
use x509_cert::Certificate;
use x509_cert::der::{Decode, Encode};

use super::Check;
use super::chain::{self, is_signed_by};
use super::names::Names;

#[derive(Debug)]
pub(super) struct Verifier {
    /// The roots for rustls, which are those of the CA file if there is one.
    pub(super) roots: RootCertStore,
    /// The certificates in the CA file. It is empty if the system's roots are used.
    pub(super) ca_file: Vec<CertificateDer<'static>>,
    pub(super) check: Check,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
    /// These two are for error messages.
    pub(super) ca_option: &'static str,
    pub(super) name_remedy: &'static str,
}

impl Verifier {
    /// The names of which the certificate must have one. It is empty if any name will do.
    fn wanted_names(&self, host: &ServerName<'_>) -> Vec<String> {
        let own = host.to_str().into_owned();
        match (&self.check, host) {
            (Check::Nothing | Check::Issuer, _) => Vec::new(),
            (Check::Name(name), _) => vec![name.clone()],
            (Check::HostOr(others), ServerName::IpAddress(_)) => [&[own], &others[..]].concat(),
            (Check::Host | Check::HostOr(_), _) => vec![own],
        }
    }

    /// Fails if rustls does not trust the certificate, and otherwise tells whether it has a wanted name.
    fn check_with_rustls(
        &self,
        certificate: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        wanted: &[String],
        now: UnixTime,
    ) -> Result<bool, Error> {
        let (parsed, algorithms) = (certificate.try_into()?, self.algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, others, now, algorithms)?;
        let mut names = wanted.iter().flat_map(|it| ServerName::try_from(&**it));
        Ok(wanted.is_empty() || names.any(|name| verify_server_name(&parsed, &name).is_ok()))
    }

    fn untrusted_error(&self, cause: CertificateError) -> Error {
        let remedy = match cause {
            CertificateError::UnknownIssuer => format!(
                "set the URL option {} to the CA that signed it, or to the certificate itself",
                self.ca_option
            ),
            _ => "the server needs a new certificate".to_owned(),
        };
        explained(format!("{}; {remedy}", Error::from(cause)))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if matches!(self.check, Check::Nothing) {
            return Ok(ServerCertVerified::assertion());
        }
        let wanted = self.wanted_names(host);
        let by_rustls = self.check_with_rustls(certificate, others, &wanted, now);
        if by_rustls == Ok(true) {
            return Ok(ServerCertVerified::assertion());
        }

        let parsed = parse(certificate)?;
        let names = Names::of(&parsed)?;
        let is_in_ca_file = self.ca_file.iter().any(|it| it == certificate);
        let by_ca_file = match is_in_ca_file {
            true => chain::check_server(&parsed, now),
            false => chain::check(&parsed, others, &self.ca_file, now, &self.algorithms),
        };
        let needs_no_name = wanted.is_empty()
            || (is_in_ca_file && matches!(self.check, Check::HostOr(_)) && !names.has_list());
        match (by_ca_file, by_rustls) {
            (Ok(()), _) if needs_no_name || wanted.iter().any(|name| names.contains(name)) => {
                Ok(ServerCertVerified::assertion())
            }
            (Ok(()), _) | (_, Ok(_)) => Err(explained(format!(
                "the server's certificate is not valid for name {}, but for {names}; {}",
                wanted.join(" or "),
                self.name_remedy
            ))),
            // rustls reports as `Other` the causes in the table above, which are not the real ones.
            (Err(cause), Err(Error::InvalidCertificate(CertificateError::Other(_))))
            | (_, Err(Error::InvalidCertificate(cause))) => Err(self.untrusted_error(cause)),
            (_, Err(error)) => Err(error),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if ParsedCertificate::try_from(certificate).is_ok() {
            return crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms);
        }
        // rustls has no function for TLS 1.2 that takes a bare public key.
        let schemes = self.algorithms.mapping.iter();
        let algorithms = schemes.filter(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = algorithms.flat_map(|(_, algorithms)| algorithms.iter().copied());
        let (signer, signature) = (parse(certificate)?, signed.signature());
        match is_signed_by(&signer, message, signature, algorithms) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(certificate)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// The public key of a certificate of any version.
pub(super) fn public_key(
    certificate: &CertificateDer<'_>,
) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    if let Ok(parsed) = ParsedCertificate::try_from(certificate) {
        return Ok(parsed.subject_public_key_info());
    }
    let key = parse(certificate)?.tbs_certificate.subject_public_key_info;
    let key = key.to_der().map_err(|_| CertificateError::BadEncoding)?;
    Ok(key.into())
}

fn parse(certificate: &CertificateDer<'_>) -> Result<Certificate, CertificateError> {
    Certificate::from_der(certificate).map_err(|_| CertificateError::BadEncoding)
}

/// An error that rustls shows with this message.
fn explained(message: String) -> Error {
    Error::Other(OtherError(Arc::new(std::io::Error::other(message))))
}
