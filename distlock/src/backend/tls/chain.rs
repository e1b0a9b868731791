//! Checks that a certificate which rustls has refused was issued by a CA in the user's CA file.
//!
//! It differs from rustls in two ways only: the server's certificate may be marked as a CA, and it may be
//! of version 1. It implements less than rustls does, and refuses what it does not implement. So no
//! certificate of the chain may have name constraints, or a critical extension that is not checked here.

use tokio_rustls::rustls::CertificateError;
use tokio_rustls::rustls::crypto::WebPkiSupportedAlgorithms;
use tokio_rustls::rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm, UnixTime};
use x509_cert::der::asn1::{AnyRef, BitStringRef};
use x509_cert::der::oid::db::rfc5280::ID_KP_SERVER_AUTH;
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::{
    BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName,
};
use x509_cert::spki::AlgorithmIdentifierOwned;
use x509_cert::{Certificate, Version};

/// The most certificates that are considered among those that the server sends with its own.
const MAX_INTERMEDIATES: usize = 8;

/// The extension `nsCertType`, with which older tools limit a certificate to clients. Its second bit
/// allows a server.
const NETSCAPE_TYPE: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.113730.1.1");

/// Follows the issuers from `server` through the `others` that it sent, up to one in `ca_file`.
pub(super) fn check(
    server: &Certificate,
    others: &[CertificateDer<'_>],
    ca_file: &[CertificateDer<'_>],
    now: UnixTime,
    algorithms: &WebPkiSupportedAlgorithms,
) -> Result<(), CertificateError> {
    let parse = |der: &CertificateDer<'_>| Certificate::from_der(der).ok();
    let trusted = Vec::from_iter(ca_file.iter().filter_map(parse));
    let mut others = Vec::from_iter(others.iter().take(MAX_INTERMEDIATES).filter_map(parse));
    // Each step takes a certificate out of `others`, so the loop ends.
    let (mut current, mut cas_below) = (server.clone(), 0);
    check_server(server, now)?;
    loop {
        let is_issuer = |ca: &Certificate| has_issued(ca, &current, algorithms);
        // Version 1 has no way to mark a CA. Such a root counts as one only because the user trusts it.
        let is_root = |ca: &&Certificate| is_old_root(ca) || may_issue(ca, cas_below);
        if let Some(ca) = trusted.iter().filter(is_root).find(|ca| is_issuer(ca)) {
            // If the file also has the CAs above this one, their limits apply too.
            let above = |&below: &&Certificate| {
                (trusted.iter()).find(|ca| *ca != below && has_issued(ca, below, algorithms))
            };
            let mut cas = std::iter::successors(Some(ca), above).take(MAX_INTERMEDIATES);
            return cas.try_for_each(|ca| check_usable(ca, now));
        }
        let next = (others.iter()).position(|ca| may_issue(ca, cas_below) && is_issuer(ca));
        current = others.swap_remove(next.ok_or(CertificateError::UnknownIssuer)?);
        check_usable(&current, now)?;
        cas_below += 1;
    }
}

/// Checks that a TLS server may use this certificate as its own.
pub(super) fn check_server(server: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    check_usable(server, now)?;
    let contents = &server.tbs_certificate;
    let for_tls =
        |it: KeyUsage| it.digital_signature() || it.key_encipherment() || it.key_agreement();
    let usage = contents.get::<KeyUsage>();
    let mut extensions = contents.extensions.iter().flatten();
    let netscape_type = extensions.find(|extension| extension.extn_id == NETSCAPE_TYPE);
    let is_for_servers = netscape_type.is_none_or(|extension| {
        let bits = BitStringRef::from_der(extension.extn_value.as_bytes());
        bits.is_ok_and(|bits| bits.bits().nth(1) == Some(true))
    });
    match is_for_servers && usage.is_ok_and(|it| it.is_none_or(|(_, usage)| for_tls(usage))) {
        true => Ok(()),
        false => Err(CertificateError::InvalidPurpose),
    }
}

/// Whether a certificate says that it is not a CA, or says nothing and was issued by another.
pub(super) fn is_end_entity(certificate: &CertificateDer<'_>) -> bool {
    Certificate::from_der(certificate).is_ok_and(|certificate| {
        let contents = certificate.tbs_certificate;
        match contents.get::<BasicConstraints>() {
            Ok(Some((_, constraints))) => !constraints.ca,
            _ => contents.subject != contents.issuer,
        }
    })
}

/// Checks the dates and the extensions of one certificate in a TLS server's chain.
fn check_usable(certificate: &Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let contents = &certificate.tbs_certificate;
    if now.as_secs() < contents.validity.not_before.to_unix_duration().as_secs() {
        return Err(CertificateError::NotValidYet);
    }
    if now.as_secs() > contents.validity.not_after.to_unix_duration().as_secs() {
        return Err(CertificateError::Expired);
    }
    let known = [
        BasicConstraints::OID,
        ExtendedKeyUsage::OID,
        KeyUsage::OID,
        SubjectAltName::OID,
    ];
    for extension in contents.extensions.iter().flatten() {
        let id = extension.extn_id;
        if id == NameConstraints::OID || (extension.critical && !known.contains(&id)) {
            return Err(CertificateError::UnhandledCriticalExtension);
        }
    }
    match contents.get::<ExtendedKeyUsage>() {
        Ok(None) => Ok(()),
        Ok(Some((_, purposes))) if purposes.0.contains(&ID_KP_SERVER_AUTH) => Ok(()),
        _ => Err(CertificateError::InvalidPurpose),
    }
}

fn is_old_root(certificate: &Certificate) -> bool {
    let contents = &certificate.tbs_certificate;
    contents.version == Version::V1 && contents.subject == contents.issuer
}

/// Whether `ca` is marked as a CA that may have this many other CAs between itself and a server.
fn may_issue(ca: &Certificate, cas_below: u8) -> bool {
    let contents = &ca.tbs_certificate;
    let Ok(Some((_, constraints))) = contents.get::<BasicConstraints>() else {
        return false;
    };
    let usage = contents.get::<KeyUsage>();
    constraints.ca
        && (constraints.path_len_constraint).is_none_or(|limit| cas_below <= limit)
        && usage.is_ok_and(|usage| usage.is_none_or(|(_, usage)| usage.key_cert_sign()))
}

fn has_issued(
    ca: &Certificate,
    certificate: &Certificate,
    algorithms: &WebPkiSupportedAlgorithms,
) -> bool {
    let contents = &certificate.tbs_certificate;
    if contents.issuer != ca.tbs_certificate.subject {
        return false;
    }
    let (Ok(message), Some(signature)) = (contents.to_der(), certificate.signature.as_bytes())
    else {
        return false;
    };
    let algorithms = (algorithms.all.iter().copied())
        .filter(|algorithm| is_algorithm(&contents.signature, &algorithm.signature_alg_id()));
    is_signed_by(ca, &message, signature, algorithms)
}

/// Whether the key of `signer` made `signature`, with one of `algorithms`.
pub(super) fn is_signed_by(
    signer: &Certificate,
    message: &[u8],
    signature: &[u8],
    mut algorithms: impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm>,
) -> bool {
    let key_info = &signer.tbs_certificate.subject_public_key_info;
    let key = key_info.subject_public_key.raw_bytes();
    algorithms.any(|algorithm| {
        is_algorithm(&key_info.algorithm, &algorithm.public_key_alg_id())
            && algorithm.verify_signature(key, message, signature).is_ok()
    })
}

/// rustls identifies an algorithm by the contents of its DER sequence.
fn is_algorithm(identifier: &AlgorithmIdentifierOwned, contents: &[u8]) -> bool {
    let der = identifier.to_der().unwrap_or_default();
    AnyRef::from_der(&der).is_ok_and(|sequence| sequence.value() == contents)
}
