//! Translates the URL options of pgJDBC, Prisma and other drivers into libpq's parameters. Hosting
//! services print them in their URLs.

use crate::types::error::{Error, Result};

/// Options that mean the same as a parameter of libpq.
const RENAMED: &[(&str, &str)] = &[
    ("channelBinding", "channel_binding"),
    ("connectTimeout", "connect_timeout"),
    ("gssEncMode", "gssencmode"),
    ("requireAuth", "require_auth"),
    ("sslNegotiation", "sslnegotiation"),
];

/// Options for another driver's pool, caches, types or logs, for the session's schema or timeouts, or
/// for the choice among hosts, which distlock makes itself.
const IGNORED: &str = "\
    connection_limit max_connection_lifetime max_idle_connection_lifetime pgbouncer pool_timeout \
    schema socket_timeout statement_cache_size \
    pool_mode supa workaround uselibpqcompat \
    pool_health_check_period pool_max_conn_idle_time pool_max_conn_lifetime pool_max_conns \
    pool_min_conns default_query_exec_mode statement_cache_capacity statement-cache-capacity \
    prepared_statements search_path timezone TimeZone statement_timeout lock_timeout \
    idle_in_transaction_session_timeout \
    ApplicationName adaptiveFetch adaptiveFetchMaximum adaptiveFetchMinimum allowEncodingChanges \
    assumeMinServerVersion autosave binaryTransfer binaryTransferDisable binaryTransferEnable \
    cancelSignalTimeout characterEncoding cleanupSavepoints currentSchema \
    databaseMetadataCacheFields databaseMetadataCacheFieldsMiB defaultRowFetchSize \
    disableColumnSanitiser escapeSyntaxCallMode groupStartupParameters hideUnprivilegedObjects \
    hostRecheckSeconds jaasApplicationName jaasLogin kerberosServerName loadBalanceHosts \
    logServerErrorDetail logUnclosedConnections loggerFile loggerLevel loginTimeout maxResultBuffer \
    maxSendBufferSize preferQueryMode prepareThreshold preparedStatementCacheQueries \
    preparedStatementCacheSizeMiB protocolVersion quoteReturningIdentifiers reWriteBatchedInserts \
    readOnly readOnlyMode receiveBufferSize sendBufferSize socketTimeout sslResponseTimeout \
    stringtype targetServerType tcpKeepAlive tcpNoDelay unknownLength useSpnego useUnicode";

/// Options that distlock cannot honour, and the rest of their error message.
const REFUSED: &[(&str, &str)] = &[
    (
        "socketFactory socketFactoryArg cloudSqlInstance ipTypes unixSocketPath",
        "needs a Java class to connect; put the address of the server or its proxy in the URL",
    ),
    (
        "authenticationPluginClassName wrapperPlugins enableIamAuth",
        "needs a Java class to log in; pass the token through password_file or \
         LockerBuilder::credentials",
    ),
    (
        "sslfactory sslfactoryarg sslhostnameverifier sslpasswordcallback",
        "needs a Java class for TLS; use sslmode, sslrootcert, sslcert and sslkey",
    ),
    (
        "sslidentity",
        "names a PKCS #12 file; convert it with `openssl pkcs12`, and use sslcert and sslkey",
    ),
    // These are distlock's own, and their first values have been taken already.
    ("prefix connections password_file", "is repeated"),
];

/// Returns only options for which `is_libpq` holds, in their order. It fails on an unknown one.
pub(super) fn translate(
    options: Vec<(String, String)>,
    is_jdbc: bool,
    is_libpq: impl Fn(&str) -> bool,
) -> Result<Vec<(String, String)>> {
    let mut translated: Vec<(String, String)> = Vec::new();
    let has = |name: &str, value: &str| options.iter().any(|it| it.0 == name && it.1 == value);
    // pgJDBC verifies the server for `ssl=true`, and libpq does not.
    let ssl_verifies = is_jdbc
        && !has("sslfactory", "org.postgresql.ssl.NonValidatingFactory")
        && !options.iter().any(|(name, _)| name == "sslmode");
    let is_verifying = |options: &[(String, String)]| {
        last_sslmode(options).is_some_and(|mode| mode.starts_with("verify"))
    };
    let mut previous = "";
    for (name, value) in &options {
        let renamed = RENAMED.iter().find(|(other, _)| other == name);
        let name = renamed.map_or(name.as_str(), |(_, libpq)| libpq);
        let parameter = match (name, value.as_str()) {
            (name, value) if is_libpq(name) => Some((name, value)),
            ("ssl", "true" | "1" | "") if ssl_verifies => Some(("sslmode", "verify-full")),
            ("ssl", "true" | "1" | "") | ("requiressl", "1") => {
                (!is_verifying(&translated)).then_some(("sslmode", "require"))
            }
            ("ssl", "false" | "0") | ("requiressl", "0") => None,
            // asyncpg has this name for sslmode.
            ("ssl", mode) => Some(("sslmode", mode)),
            ("requiressl", _) => return Err(error(name, "must be 0 or 1")),
            ("sslaccept", "strict" | "accept_invalid_certs") => None,
            ("sslaccept", _) => return Err(error(name, "must be strict or accept_invalid_certs")),
            ("sslfactory", "org.postgresql.ssl.DefaultJavaSSLFactory") => {
                Some(("sslrootcert", "system"))
            }
            (
                "sslfactory",
                "org.postgresql.ssl.NonValidatingFactory" | "org.postgresql.ssl.LibPQFactory",
            ) => None,
            _ if is_listed(IGNORED, name) => None,
            _ => return Err(refusal(name, previous)),
        };
        translated.extend(parameter.map(|(name, value)| (name.to_owned(), value.to_owned())));
        previous = name;
    }
    let is_weak = matches!(
        last_sslmode(&translated).as_deref(),
        None | Some("allow" | "prefer" | "require" | "verify-ca")
    );
    if has("sslaccept", "strict") && is_weak {
        translated.push(("sslmode".to_owned(), "verify-full".to_owned()));
    }
    Ok(translated)
}

fn last_sslmode(options: &[(String, String)]) -> Option<String> {
    let (_, mode) = options.iter().rfind(|(name, _)| name == "sslmode")?;
    Some(mode.to_lowercase())
}

fn is_listed(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

fn refusal(name: &str, previous: &str) -> Error {
    match REFUSED.iter().find(|(names, _)| is_listed(names, name)) {
        Some((_, problem)) => error(name, problem),
        // The name is left out, because it may be the rest of the password.
        None if previous.ends_with("password") => Error::config(format!(
            "unknown URL option after {previous}; correct its name, or write a & in the password as %26"
        )),
        None => Error::config(format!("unknown URL option {name:?} for postgres://")),
    }
}

fn error(name: &str, problem: &str) -> Error {
    Error::config(format!("URL option {name} {problem}"))
}
