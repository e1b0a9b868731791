//! The parameters of libpq 18. Each takes its value from the URL, or else from the service file, or else
//! from its environment variable.

use std::collections::HashMap;
use std::time::Duration;

use super::environment::Environment;
use super::{other_drivers, service};
use crate::backend::sql::dialect::separators::check_has_no_password;
use crate::backend::url::{StoreUrl, host_or_empty};
use crate::types::error::{Error, Result};

/// Each parameter, and its environment variable if it has one. A parameter that no code asks for is
/// ignored, and docs/postgresql.md says why.
const PARAMETERS: &[(&str, Option<&str>)] = &[
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("client_encoding", Some("PGCLIENTENCODING")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("fallback_application_name", None),
    ("gssdelegation", Some("PGGSSDELEGATION")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("gsslib", Some("PGGSSLIB")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_count", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("krbsrvname", Some("PGKRBSRVNAME")),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("max_protocol_version", Some("PGMAXPROTOCOLVERSION")),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("oauth_client_id", None),
    ("oauth_client_secret", None),
    ("oauth_issuer", None),
    ("oauth_scope", None),
    ("options", Some("PGOPTIONS")),
    ("passfile", Some("PGPASSFILE")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("replication", None),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("scram_client_key", None),
    ("scram_server_key", None),
    ("service", Some("PGSERVICE")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslcompression", Some("PGSSLCOMPRESSION")),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslkeylogfile", None),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslpassword", None),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslsni", Some("PGSSLSNI")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("tcp_user_timeout", None),
    ("user", Some("PGUSER")),
];

/// Parameters that ask for something that distlock lacks, the values with which they do not, and the
/// rest of the error message.
const UNSUPPORTED: &[(&[&str], &[&str], &str)] = &[
    (
        &["gssencmode"],
        &["disable", "prefer"],
        "must be disable or prefer, because distlock has no GSSAPI; encrypt with sslmode=verify-full",
    ),
    (
        &["replication"],
        &["0", "off", "false", "no"],
        "asks for a replication connection, which is not for locks; remove it",
    ),
    (
        &["min_protocol_version"],
        &["3.0"],
        "must be 3.0, which is the only protocol version that distlock speaks",
    ),
    (
        &[
            "oauth_issuer",
            "oauth_client_id",
            "oauth_client_secret",
            "oauth_scope",
        ],
        &[],
        "is for OAuth, which distlock lacks; log in with a password or a client certificate",
    ),
    (
        &["scram_client_key", "scram_server_key"],
        &[],
        "is a SCRAM key, with which distlock cannot log in; give the password instead",
    ),
    (
        &["sslkeylogfile"],
        &[],
        "asks for a log of the TLS keys, which distlock does not write; remove it",
    ),
];

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Url,
    Service,
    Variable(&'static str),
}

pub(crate) struct Parameters {
    values: HashMap<&'static str, (String, Source)>,
}

impl Parameters {
    /// Takes all the options that are left in the URL.
    pub(crate) fn read(store_url: &mut StoreUrl, environment: &Environment) -> Result<Self> {
        let mut this = Self {
            values: HashMap::new(),
        };
        let mut from_url = parts_before_options(store_url)?;
        let is_known = |name: &str| known_name(name).is_some();
        let options = other_drivers::translate(store_url.take_rest(), store_url.is_jdbc, is_known)?;
        // One host in an option replaces a list of hosts, and keeps the port of the first.
        let host_option = options.iter().rfind(|(name, _)| name == "host");
        if host_option.is_some_and(|(_, hosts)| !hosts.contains(',')) {
            for (_, ports) in from_url.iter_mut().filter(|(name, _)| name == "port") {
                ports.truncate(ports.find(',').unwrap_or(ports.len()));
            }
        }
        // The last value in the URL counts.
        for (name, value) in from_url.into_iter().chain(options).rev() {
            if !name.contains("password") {
                check_has_no_password("a part of the URL", &value)?;
            }
            this.add(&name, &value, Source::Url);
        }

        if let Some(name) = environment.variable("PGSERVICE") {
            this.add("service", name, Source::Variable("PGSERVICE"));
        }
        if let Some(name) = this.get("service") {
            let source = this.source("service");
            for (name, value) in service::read(name, &source, environment, is_known)? {
                this.add(&name, &value, Source::Service);
            }
        }
        for &(name, variable) in PARAMETERS {
            if let Some(variable) = variable
                && let Some(value) = environment.variable(variable)
            {
                this.add(name, value, Source::Variable(variable));
            }
        }
        if (environment.variable("PGREQUIRESSL")).is_some_and(|it| it.starts_with('1')) {
            this.add("sslmode", "require", Source::Variable("PGREQUIRESSL"));
        }
        this.check_supported()?;
        Ok(this)
    }

    /// Sets a parameter that has no value yet.
    fn add(&mut self, name: &str, value: &str, source: Source) {
        if let Some(name) = known_name(name) {
            let entry = self.values.entry(name);
            entry.or_insert_with(|| (value.to_owned(), source));
        }
    }

    fn check_supported(&self) -> Result<()> {
        for (names, harmless, problem) in UNSUPPORTED {
            for name in *names {
                if (self.get(name)).is_some_and(|it| !harmless.contains(&&*it.to_lowercase())) {
                    return Err(self.error(name, problem));
                }
            }
        }
        // The protocol ends a text at this character.
        match (self.values.iter()).find(|(_, (value, _))| value.contains('\0')) {
            Some((name, _)) => Err(self.error(name, "has a NUL character; remove it")),
            None => Ok(()),
        }
    }

    /// An empty value selects the default, as in libpq, and so gives `None`.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        let (value, _) = self.values.get(name)?;
        Some(value.as_str()).filter(|value| !value.is_empty())
    }

    /// Whether the URL itself gives the parameter, be it with an empty value.
    pub(crate) fn is_in_url(&self, name: &str) -> bool {
        matches!(self.values.get(name), Some((_, Source::Url)))
    }

    /// The value, which must be one of `choices`. An empty one is an error here.
    pub(crate) fn choice(
        &self,
        name: &str,
        choices: &[&'static str],
    ) -> Result<Option<&'static str>> {
        let find = |(value, _): &(String, Source)| {
            let found = choices.iter().find(|it| it.eq_ignore_ascii_case(value));
            let problem = || format!("must be one of {}", choices.join(", "));
            found.copied().ok_or_else(|| self.error(name, &problem()))
        };
        self.values.get(name).map(find).transpose()
    }

    /// The value as a number. A negative one gives 0.
    pub(crate) fn number(&self, name: &str) -> Result<Option<u32>> {
        let parse = |value: &str| match value.trim().parse::<i32>() {
            Ok(number) => Ok(u32::try_from(number).unwrap_or(0)),
            Err(_) => Err(self.error(name, "must be a whole number, without a unit")),
        };
        self.get(name).map(parse).transpose()
    }

    /// The value as a number of `unit`s. Zero selects the default, and so gives `None`.
    pub(crate) fn duration(&self, name: &str, unit: Duration) -> Result<Option<Duration>> {
        let count = self.number(name)?.filter(|&count| count > 0);
        Ok(count.map(|count| unit * count))
    }

    /// Where the user has set the parameter, for error messages.
    pub(crate) fn source(&self, name: &str) -> String {
        match self.values.get(name) {
            None | Some((_, Source::Url)) => format!("URL option {name}"),
            Some((_, Source::Variable(variable))) => format!("environment variable {variable}"),
            Some((_, Source::Service)) => {
                format!("{name} in the service of {}", self.source("service"))
            }
        }
    }

    pub(crate) fn error(&self, name: &str, problem: &str) -> Error {
        Error::config(format!("{} {problem}", self.source(name)))
    }
}

fn known_name(name: &str) -> Option<&'static str> {
    let mut names = PARAMETERS.iter().map(|(known, _)| *known);
    names.find(|known| *known == name)
}

/// The parameters that `user:password@host:port,host:port/dbname` stands for.
fn parts_before_options(store_url: &StoreUrl) -> Result<Vec<(String, String)>> {
    let credentials = store_url.credentials()?;
    let hosts = store_url.hosts.iter().map(host_or_empty);
    let ports = store_url.hosts.iter().map(|url| url.port());
    let ports = ports.map(|port| port.map(|it| it.to_string()).unwrap_or_default());
    let parts = [
        ("user", credentials.user.unwrap_or_default()),
        ("password", credentials.password.unwrap_or_default()),
        ("host", hosts.collect::<Result<Vec<_>>>()?.join(",")),
        ("port", Vec::from_iter(ports).join(",")),
        ("dbname", store_url.trimmed_path()?),
    ];
    let given = parts.into_iter().filter(|(_, value)| !value.is_empty());
    Ok(given.map(|(name, it)| (name.to_owned(), it)).collect())
}
