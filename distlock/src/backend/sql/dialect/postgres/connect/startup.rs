//! Logs in, with the parameters `options`, `channel_binding` and `require_auth`.

use std::error::Error as _;
use std::io;
use std::sync::Arc;

use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use tokio_postgres::error::DbError;
use tokio_rustls::rustls;

use super::stream::{AlreadyNegotiated, Seen, Stream, Transport};
use crate::backend::login::Login;
use crate::backend::sql::dialect::postgres::client::{Client, store_error};
use crate::backend::sql::dialect::postgres::config::Parameters;
use crate::types::error::{Error, ErrorKind, Result};

/// The values of `require_auth`.
const METHODS: [&str; 7] = [
    "none",
    "password",
    "md5",
    "gss",
    "sspi",
    "scram-sha-256",
    "oauth",
];

pub(super) struct Account<'a> {
    pub(super) user: &'a str,
    pub(super) database: &'a str,
    /// An error is that of the password file.
    pub(super) password: Result<Option<String>>,
}

pub(super) struct Startup {
    config: Config,
    refused_methods: Vec<&'static str>,
    /// Where the user has set these parameters, for error messages.
    require_auth_source: String,
    channel_binding_source: String,
    options_source: String,
}

impl Startup {
    pub(super) fn new(parameters: &Parameters) -> Result<Self> {
        let mut config = Config::new();
        // With these two the driver sends nothing before it calls `AlreadyNegotiated`.
        config.ssl_mode(SslMode::Require);
        config.ssl_negotiation(SslNegotiation::Direct);
        let binding = parameters.choice("channel_binding", &["disable", "prefer", "require"])?;
        config.channel_binding(match binding {
            Some("disable") => ChannelBinding::Disable,
            Some("require") => ChannelBinding::Require,
            _ => ChannelBinding::Prefer,
        });
        if let Some(options) = parameters.get("options") {
            config.options(options);
        }
        Ok(Self {
            config,
            refused_methods: refused_methods(parameters)?,
            require_auth_source: parameters.source("require_auth"),
            channel_binding_source: parameters.source("channel_binding"),
            options_source: parameters.source("options"),
        })
    }

    /// It also returns the process id that the server has announced.
    pub(super) async fn log_in(
        &self,
        transport: Transport,
        account: Account<'_>,
        login: &Login,
    ) -> Result<(Client, Option<u64>)> {
        let mut config = self.config.clone();
        config.user(account.user).dbname(account.database);
        if let Ok(Some(password)) = &account.password {
            config.password(password);
        }
        let seen = Arc::<Seen>::default();
        let stream = Stream::new(transport, self.refused_methods.clone(), seen.clone());
        match config.connect_raw(stream, AlreadyNegotiated).await {
            Ok((driver, socket)) => {
                login.accepted();
                let pid = seen.pid.get().copied().map(u64::from);
                Ok((Client::new(driver, socket), pid))
            }
            Err(error) => Err(match seen.method.get() {
                Some(method) if self.refused_methods.contains(method) => Error::config(format!(
                    "PostgreSQL asks for the authentication method {method}, which {} does not \
                     allow; change that, or the server's pg_hba.conf",
                    self.require_auth_source
                )),
                _ => self.explain(error, account, login),
            }),
        }
    }

    /// Chooses the kind of a failed login's error, and adds the remedy.
    fn explain(&self, error: tokio_postgres::Error, account: Account<'_>, login: &Login) -> Error {
        let state = error.code().map(|state| state.code().to_owned());
        // The driver shows the kind of its own errors only in their text, and PgBouncer has one SQLSTATE
        // for all of its own.
        let cause = error.source().map(ToString::to_string);
        let text = error.as_db_error().map(DbError::message).map(String::from);
        let text = text.or(cause).unwrap_or_default();
        let has = |words: &str| text.contains(words);
        let is_alert = is_tls_alert(&error);
        let is_drivers_refusal = error.to_string().contains("authentication");
        let error = store_error(error);
        let config = |remedy: &str| error.clone().with_kind(ErrorKind::Config).with_note(remedy);
        match state.as_deref() {
            None if has("password missing") => account.password.err().unwrap_or_else(|| {
                config("give one in the URL, password_file, PGPASSWORD or ~/.pgpass")
            }),
            None if has("channel binding") => config(&format!(
                "{} needs TLS, SCRAM, and a certificate that is signed with RSA or ECDSA; provide \
                 those, or set channel_binding=prefer",
                self.channel_binding_source
            )),
            None if is_drivers_refusal => {
                config("distlock logs in with SCRAM, MD5, a plain password or a client certificate")
            }
            None if is_alert => config("check that the server trusts the file of sslcert"),
            Some("28000") if has("pg_hba.conf") => login.refused(config(
                "change that file, or choose the encryption that it allows with sslmode",
            )),
            Some(state) if state.starts_with("28") || has("authentication failed") => {
                login.refused(error.with_kind(ErrorKind::Config))
            }
            Some("08P01") if has("startup parameter") => config(&format!(
                "remove {}, or add it to the pooler's ignore_startup_parameters",
                self.options_source
            )),
            Some("22023" | "42601" | "42704" | "55P02") if self.config.get_options().is_some() => {
                config(&format!("check {}", self.options_source))
            }
            _ => error,
        }
    }
}

/// In TLS 1.3, a server refuses a client's certificate only after the handshake.
fn is_tls_alert(error: &tokio_postgres::Error) -> bool {
    let cause = error.source().and_then(|it| it.downcast_ref::<io::Error>());
    let cause = cause.and_then(|it| it.get_ref()?.downcast_ref());
    matches!(cause, Some(rustls::Error::AlertReceived(_)))
}

/// `require_auth` lists either the methods that are allowed, or those that are not, each after a `!`.
fn refused_methods(parameters: &Parameters) -> Result<Vec<&'static str>> {
    let Some(list) = parameters.get("require_auth") else {
        return Ok(Vec::new());
    };
    let is_negated = list.starts_with('!');
    let method = |entry: &str| {
        let name = entry.strip_prefix(if is_negated { "!" } else { "" })?;
        METHODS.into_iter().find(|known| *known == name)
    };
    let Some(listed) = list.split(',').map(method).collect::<Option<Vec<_>>>() else {
        let known = METHODS.join(", ");
        let problem = format!("must list some of {known}, with a ! before all of them or none");
        return Err(parameters.error("require_auth", &problem));
    };
    let is_refused = |method: &&str| listed.contains(method) == is_negated;
    Ok(METHODS.into_iter().filter(is_refused).collect())
}
