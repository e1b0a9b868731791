//! Encrypts a socket as libpq's `ssl*` parameters and the files in `~/.postgresql` ask.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::client::{ResolvesClientCert, Resumption};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::version::{TLS12, TLS13};
use tokio_rustls::rustls::{ClientConfig, SignatureScheme, SupportedProtocolVersion};

use super::socket::{Socket, network_error};
use super::stream::Transport;
use crate::backend::sql::dialect::postgres::config::{Environment, Host, Parameters};
use crate::backend::tls::{Check, FileOption, TlsOptions};
use crate::types::error::{Error, ErrorKind, Result};

/// The message with which a client asks for TLS: its length, and the code 1234 5679.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

const MODES: [&str; 6] = [
    "disable",
    "allow",
    "prefer",
    "require",
    "verify-ca",
    "verify-full",
];

/// How well a connection is protected.
#[derive(Clone, Copy)]
pub(crate) enum Encryption {
    Off,
    /// TLS is required, but anyone could be at the other end.
    Unverified,
    /// A server that offered no TLS would have been accepted too.
    Optional,
    /// The server has proved who it is, by its certificate or by channel binding.
    Verified,
}

pub(super) struct Tls {
    /// It is `None` if TLS is never used. An error is reported when a server offers TLS.
    config: Option<Result<ClientConfig>>,
    is_required: bool,
    /// Whether the handshake starts at once, without [`SSL_REQUEST`].
    is_direct: bool,
    must_send_certificate: bool,
    /// The protection of a connection that uses TLS.
    encryption: Encryption,
    /// Which settings come from outside the URL, for error messages.
    notes: Vec<String>,
}

impl Tls {
    pub(super) fn new(
        parameters: &Parameters,
        environment: &Environment,
        hosts: &[Host],
    ) -> Result<Self> {
        let mode = mode(parameters)?;
        let is_required = !matches!(mode, "disable" | "allow" | "prefer");
        let negotiation = parameters.choice("sslnegotiation", &["postgres", "direct"])?;
        let is_direct = negotiation == Some("direct");
        if is_direct && !is_required {
            return Err(parameters.error(
                "sslnegotiation",
                "is direct, so set sslmode=require or higher",
            ));
        }
        let certificate_mode =
            parameters.choice("sslcertmode", &["disable", "allow", "require"])?;
        let sends_name = parameters.choice("sslsni", &["0", "1"])? != Some("0");
        let mut this = Self {
            config: None,
            is_required,
            is_direct,
            must_send_certificate: certificate_mode == Some("require"),
            encryption: Encryption::Off,
            notes: Vec::new(),
        };
        if mode == "disable" || hosts.iter().all(Host::is_socket) {
            return Ok(this);
        }

        if parameters.get("sslmode").is_some() && !parameters.is_in_url("sslmode") {
            let source = parameters.source("sslmode");
            this.notes.push(format!("sslmode comes from {source}"));
        }
        let sends_certificate = certificate_mode != Some("disable");
        let options = this.options(parameters, environment, mode, sends_certificate)?;
        let binding = parameters.get("channel_binding");
        this.encryption = match options.check {
            _ if binding.is_some_and(|it| it.eq_ignore_ascii_case("require")) => {
                Encryption::Verified
            }
            _ if !is_required => Encryption::Optional,
            Check::Nothing => Encryption::Unverified,
            _ => Encryption::Verified,
        };
        let may_be_prisma = parameters.is_in_url("sslcert") && options.key.path.is_none();
        let mut config = options.into_config().map_err(|error| match may_be_prisma {
            true => error.with_note("if it is the server's CA, as in Prisma, write sslrootcert"),
            false => this.with_notes(error),
        });
        // A client certificate that the URL does not name may be meant for other servers, or have a
        // passphrase for which psql would ask. The server then decides whether it needs one.
        let is_certificate_asked_for = this.must_send_certificate
            || parameters.is_in_url("sslcert")
            || parameters.is_in_url("sslkey");
        if let Err(error) = &config
            && !is_certificate_asked_for
        {
            let without = this.options(parameters, environment, mode, false)?;
            if let Ok(without) = without.into_config() {
                tracing::warn!("no client certificate is sent to PostgreSQL: {error}");
                config = Ok(without);
            }
        }
        // A file that the URL does not name may be meant for other servers. So as in libpq, a fault
        // in it does not matter to a server without TLS.
        let files = ["sslrootcert", "sslcert", "sslkey"];
        if is_required || files.iter().any(|name| parameters.is_in_url(name)) {
            config.as_ref().map_err(Error::clone)?;
        }
        this.config = Some(config.map(|mut config| {
            config.enable_sni = sends_name;
            if is_direct {
                config.alpn_protocols = vec![b"postgresql".to_vec()];
            }
            config
        }));
        Ok(this)
    }

    /// Chooses the files and the check, and notes each file that the URL does not name.
    fn options(
        &mut self,
        parameters: &Parameters,
        environment: &Environment,
        mode: &str,
        sends_certificate: bool,
    ) -> Result<TlsOptions> {
        let mut file = |name: &'static str, default: Option<&str>| {
            let named = parameters.get(name).map(String::from);
            let source = named.as_ref().map(|_| parameters.source(name));
            let path = named.or_else(|| environment.tls_file(default?))?;
            if source.is_none() || !parameters.is_in_url(name) {
                let source = source.unwrap_or_else(|| "libpq's default".to_owned());
                let note = format!("{name} is {path:?}, from {source}");
                if !self.notes.contains(&note) {
                    self.notes.push(note);
                }
            }
            Some(path)
        };
        // If TLS is optional, libpq goes on without it when the default file does not trust the server.
        // So that file protects nothing then.
        let ca = file("sslrootcert", self.is_required.then_some("root.crt"));
        let ca = ca.filter(|path| path != "system");
        let (mut cert, mut key) = (None, None);
        if sends_certificate {
            cert = file("sslcert", Some("postgresql.crt"));
            key = file("sslkey", cert.as_ref().map(|_| "postgresql.key"));
            key = key.filter(|_| cert.is_some() || parameters.is_in_url("sslkey"));
        }
        let check = match (mode, &ca) {
            // Anyone can get a certificate from a public CA, so it proves nothing unless the host name
            // is checked too.
            ("verify-full", _) | ("verify-ca", None) => Check::Host,
            (_, Some(_)) => Check::Issuer,
            (_, None) => Check::Nothing,
        };
        if !matches!(check, Check::Nothing) {
            refuse_revocation_lists(parameters, environment)?;
        }
        let option = |name, path| FileOption { name, path };
        Ok(TlsOptions {
            ca: option("sslrootcert", ca),
            cert: option("sslcert", cert),
            key: option("sslkey", key),
            check,
            name_remedy: "use that name as the host, or sslmode=verify-ca with sslrootcert",
            bundled_roots: &[],
            versions: versions(parameters)?,
        })
    }

    /// Like libpq, it never uses TLS on a Unix socket.
    pub(super) async fn negotiate(
        &self,
        mut socket: Socket,
        host: &Host,
    ) -> Result<(Transport, Encryption)> {
        if let Some(config) = self.config.as_ref().filter(|_| !host.is_socket()) {
            if self.is_direct || offers_tls(&mut socket).await.map_err(network_error)? {
                let transport = self.handshake(config.clone()?, socket, host).await?;
                return Ok((transport, self.encryption));
            }
            if self.is_required {
                return Err(self.with_notes(Error::config(
                    "PostgreSQL: the server does not support TLS; turn on its setting ssl, or set \
                     sslmode=prefer",
                )));
            }
        }
        match self.must_send_certificate {
            true => Err(no_certificate_sent()),
            false => Ok((Transport::Plain(socket), Encryption::Off)),
        }
    }

    async fn handshake(
        &self,
        mut config: ClientConfig,
        socket: Socket,
        host: &Host,
    ) -> Result<Transport> {
        let certificate = Arc::new(ClientCertificate {
            resolver: config.client_auth_cert_resolver.clone(),
            was_sent: AtomicBool::new(false),
        });
        if self.must_send_certificate {
            config.client_auth_cert_resolver = certificate.clone();
            // A handshake that resumes an earlier one has no certificates.
            config.resumption = Resumption::disabled();
        }
        let mut maker = MakeRustlsConnect::new(config);
        let Ok(connector) = MakeTlsConnect::<Socket>::make_tls_connect(&mut maker, &host.name);
        let stream = connector.connect(socket).await;
        let stream = stream.map_err(|cause| self.handshake_error(cause))?;
        if self.must_send_certificate && !certificate.was_sent.load(Ordering::Relaxed) {
            return Err(no_certificate_sent());
        }
        Ok(Transport::Tls(Box::new(stream)))
    }

    fn handshake_error(&self, cause: io::Error) -> Error {
        // These are the kinds for a handshake that rustls has refused, and for an invalid host name.
        let kind = match cause.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => ErrorKind::Config,
            _ => ErrorKind::Unavailable,
        };
        let error = Error::new(kind, "PostgreSQL: the TLS handshake failed").with_source(cause);
        self.with_notes(match self.is_direct {
            true => error.with_note("before PostgreSQL 17, remove sslnegotiation=direct"),
            false => error,
        })
    }

    fn with_notes(&self, error: Error) -> Error {
        (self.notes.iter()).fold(error, |error, note| error.with_note(note))
    }
}

/// The value of `sslmode` that is in effect. The system's roots imply `verify-full`.
fn mode(parameters: &Parameters) -> Result<&'static str> {
    let mode = parameters.choice("sslmode", &MODES)?;
    if parameters.get("sslrootcert") != Some("system") {
        return Ok(mode.unwrap_or("prefer"));
    }
    match mode {
        Some("disable") if parameters.is_in_url("sslmode") => Ok("disable"),
        Some("disable") => Err(parameters.error(
            "sslmode",
            "turns TLS off, but sslrootcert=system asks for it; write sslmode in the URL",
        )),
        _ => Ok("verify-full"),
    }
}

fn versions(parameters: &Parameters) -> Result<Vec<&'static SupportedProtocolVersion>> {
    // These names sort in the order of their versions.
    let names = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
    let limit = |name| match parameters.get(name) {
        Some(_) => parameters.choice(name, &names),
        None => Ok(None),
    };
    let min = limit("ssl_min_protocol_version")?.unwrap_or("TLSv1.2");
    let max = limit("ssl_max_protocol_version")?.unwrap_or("TLSv1.3");
    let supported = [("TLSv1.3", &TLS13), ("TLSv1.2", &TLS12)].into_iter();
    let allowed = supported.filter(|(name, _)| (min..=max).contains(name));
    let allowed = Vec::from_iter(allowed.map(|(_, version)| version));
    let problem = "must be at least TLSv1.2, and at least ssl_min_protocol_version";
    match allowed.is_empty() {
        true => Err(parameters.error("ssl_max_protocol_version", problem)),
        false => Ok(allowed),
    }
}

/// Fails if libpq would check the server's certificate against a revocation list.
fn refuse_revocation_lists(parameters: &Parameters, environment: &Environment) -> Result<()> {
    let problem = "names a revocation list, which distlock cannot check; to connect without that \
                   check, write sslcrl=&sslcrldir= in the URL";
    let mut names = ["sslcrl", "sslcrldir"].into_iter();
    if let Some(name) = names.find(|name| parameters.get(name).is_some()) {
        return Err(parameters.error(name, problem));
    }
    match environment.tls_file("root.crl") {
        Some(path) if !parameters.is_in_url("sslcrl") => Err(Error::config(format!(
            "the default of sslcrl, {path:?}, {problem}"
        ))),
        _ => Ok(()),
    }
}

/// It reads one byte only, so nothing that arrives before the handshake can pass for encrypted.
async fn offers_tls(socket: &mut Socket) -> io::Result<bool> {
    socket.write_all(&SSL_REQUEST).await?;
    match socket.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => Err(io::Error::other("it is overloaded, or is not PostgreSQL")),
    }
}

fn no_certificate_sent() -> Error {
    Error::config(
        "PostgreSQL: sslcertmode is require, but no client certificate was sent; use TLS, set \
         sslcert and sslkey, and give the server an ssl_ca_file",
    )
}

/// Records whether the server has asked for the client's certificate and got one.
#[derive(Debug)]
struct ClientCertificate {
    resolver: Arc<dyn ResolvesClientCert>,
    was_sent: AtomicBool,
}

impl ResolvesClientCert for ClientCertificate {
    fn resolve(&self, issuers: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let certificate = self.resolver.resolve(issuers, schemes);
        self.was_sent
            .store(certificate.is_some(), Ordering::Relaxed);
        certificate
    }

    fn has_certs(&self) -> bool {
        self.resolver.has_certs()
    }
}
