//! A private CA, and two certificates that it has signed, named `server` and `client`.

use std::sync::Arc;

use tempfile::TempDir;

/// A directory of PEM files. It is removed when the last clone, and the last server that uses
/// it, has been dropped.
#[derive(Clone)]
pub struct Certificates(Arc<TempDir>);

impl Certificates {
    /// The certificates are valid for 127.0.0.1, and not for `localhost`.
    #[cfg(feature = "tls")]
    pub fn generate() -> Self {
        use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

        let this = Self(Arc::new(tempfile::tempdir().expect("make a directory")));
        let write = |path, pem: String| std::fs::write(path, pem).expect("write a PEM file");
        let new_key = || KeyPair::generate().expect("generate a key");
        let named = |name: &str| {
            let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).expect("a name");
            params.distinguished_name.push(DnType::CommonName, name);
            params
        };

        let mut params = named(&this.ca());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(params, new_key()).expect("sign the CA");
        write(this.ca(), ca.pem());
        for name in ["server", "client"] {
            let key = new_key();
            let certificate = named(name).signed_by(&key, &ca).expect("sign");
            write(this.cert(name), certificate.pem());
            write(this.key(name), key.serialize_pem());
        }
        this
    }

    pub fn ca(&self) -> String {
        self.cert("ca")
    }

    pub fn cert(&self, name: &str) -> String {
        format!("{}/{name}.crt", self.0.path().display())
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}/{name}.key", self.0.path().display())
    }

    /// The options that a client needs in its `rediss://` URL.
    pub fn url_options(&self) -> String {
        let (cert, key) = (self.cert("client"), self.key("client"));
        format!("ca={}&cert={cert}&key={key}", self.ca())
    }
}
