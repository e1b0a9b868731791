//! The names that a certificate from the user's own CA is valid for.
//!
//! They are its DNS names and addresses. As in libpq and MySQL's client, its common name counts too, for
//! a host of a kind that the certificate does not list.

use std::fmt;
use std::net::IpAddr;

use tokio_rustls::rustls::CertificateError;
use x509_cert::Certificate;
use x509_cert::der::oid::db::rfc4519::CN;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

#[derive(Default)]
pub(super) struct Names {
    dns_names: Vec<String>,
    addresses: Vec<IpAddr>,
    common_name: Option<String>,
}

impl Names {
    pub(super) fn of(certificate: &Certificate) -> Result<Self, CertificateError> {
        let contents = &certificate.tbs_certificate;
        let mut subject = contents.subject.0.iter().flat_map(|part| part.0.iter());
        let common_name = subject.find(|attribute| attribute.oid == CN);
        let mut names = Self {
            common_name: common_name.and_then(|it| String::from_utf8(it.value.value().into()).ok()),
            ..Self::default()
        };
        let list = contents.get::<SubjectAltName>();
        let list = list.map_err(|_| CertificateError::BadEncoding)?;
        for name in list.into_iter().flat_map(|(_, list)| list.0) {
            match name {
                GeneralName::DnsName(name) => names.dns_names.push(name.to_string()),
                GeneralName::IpAddress(bytes) => names.addresses.push(address(bytes.as_bytes())?),
                _ => {}
            }
        }
        Ok(names)
    }

    /// Whether the certificate has any DNS name or address.
    pub(super) fn has_list(&self) -> bool {
        !self.dns_names.is_empty() || !self.addresses.is_empty()
    }

    pub(super) fn contains(&self, host: &str) -> bool {
        let Ok(address) = host.parse::<IpAddr>() else {
            let common_name = (self.common_name.iter()).filter(|_| self.dns_names.is_empty());
            return (self.dns_names.iter().chain(common_name)).any(|name| matches(name, host));
        };
        // People also write an address as `DNS:10.0.0.1`, which libpq accepts.
        let common_name = (self.common_name.iter()).filter(|_| self.addresses.is_empty());
        let mut texts = self.dns_names.iter().chain(common_name);
        self.addresses.contains(&address) || texts.any(|text| text.parse() == Ok(address))
    }
}

fn address(bytes: &[u8]) -> Result<IpAddr, CertificateError> {
    let version_4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    let address = version_4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
    address.map_err(|_| CertificateError::BadEncoding)
}

/// A `*.` at the start of `pattern` stands for exactly one label, if at least two others follow.
fn matches(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, parent))) => {
            domain.contains('.') && domain.eq_ignore_ascii_case(parent)
        }
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names = self.dns_names.clone();
        names.extend(self.addresses.iter().map(IpAddr::to_string));
        match &self.common_name {
            _ if self.has_list() => write!(f, "{names:?}"),
            Some(name) => write!(f, "the common name {name:?}"),
            None => f.write_str("no name"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_one_label_and_never_for_part_of_an_address() {
        let names = Names {
            dns_names: ["*.db.example", "*.0.0.1", "*.example"]
                .map(String::from)
                .to_vec(),
            common_name: Some("other".to_owned()),
            ..Names::default()
        };
        assert!(names.contains("One.DB.example"));
        for host in ["db.example", "a.b.db.example", "127.0.0.1", "other"] {
            assert!(!names.contains(host), "{host}");
        }
    }
}
