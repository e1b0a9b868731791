//! A private CA, and two certificates that it has signed, named `server` and `client`.

use std::process::Command;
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

    /// Runs `openssl` with each line of `commands` as its arguments, in a new directory. They should make
    /// `ca.crt`, and a `.crt` and a `.key` for `server` and for `client`. A line `cat A B > C` joins files.
    pub fn from_openssl(commands: &str) -> Self {
        let this = Self(Arc::new(tempfile::tempdir().expect("make a directory")));
        commands.lines().for_each(|line| this.run(line));
        this
    }

    /// Runs one more line, as [`from_openssl`](Self::from_openssl) does.
    pub fn run(&self, line: &str) {
        let path = |name: &str| self.0.path().join(name);
        match &Vec::from_iter(line.split_whitespace())[..] {
            [] => {}
            ["cat", sources @ .., ">", target] => {
                let read = |name: &&str| std::fs::read(path(name)).expect(name);
                let joined = Vec::from_iter(sources.iter().flat_map(read));
                std::fs::write(path(target), joined).expect(target);
            }
            arguments => {
                let mut openssl = Command::new("openssl");
                let output = openssl.args(arguments).current_dir(path("")).output();
                let output = output.expect("run openssl, which `scripts/test` installs");
                assert!(output.status.success(), "{line}: {output:?}");
            }
        }
    }

    /// What `openssl req -x509` makes: one certificate that is its own CA, and is marked as a CA. It has
    /// only the common name `localhost`, and the client uses it too.
    pub fn self_signed() -> Self {
        Self::from_openssl(
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout server.key -out server.crt
             cat server.crt > ca.crt
             cat server.crt > client.crt
             cat server.key > client.key",
        )
    }

    /// What the manuals of the servers make: a CA, and certificates from `openssl x509 -req` that have no
    /// extensions, and so are of version 1 before OpenSSL 3.2. The server's common name is `localhost`.
    pub fn without_extensions() -> Self {
        Self::from_openssl(
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=ca -keyout ca.key -out ca.crt
             req -newkey rsa:2048 -nodes -subj /CN=localhost -keyout server.key -out server.csr
             x509 -req -in server.csr -CA ca.crt -CAkey ca.key -set_serial 1 -out server.crt
             req -newkey rsa:2048 -nodes -subj /CN=client -keyout client.key -out client.csr
             x509 -req -in client.csr -CA ca.crt -CAkey ca.key -set_serial 2 -out client.crt",
        )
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
