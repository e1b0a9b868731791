//! Checks a server and the way to it, for `distlock doctor`. It needs no privilege.

use std::collections::HashMap;

use super::protocol::{Channel, Client, SslMode, TlsSettings};
use super::table_definition;
use super::variables::is_off;
use crate::backend::sql::dialect::new_nonce;
use crate::backend::sql::dialect::table::Table;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};

/// `SHOW` leaves out a variable that the server does not have, where `SELECT` would fail.
const SHOW_VARIABLES: &str = "SHOW VARIABLES WHERE Variable_name IN ('read_only', \
    'innodb_read_only', 'wsrep_on', 'wsrep_provider', 'group_replication_group_name', \
    'group_replication_single_primary_mode', 'innodb_flush_log_at_trx_commit')";

/// The server variables by name.
type Variables = HashMap<String, String>;

/// Without a `table`, the locks are session locks.
pub(super) async fn diagnose(
    client: &mut Client,
    tls: &TlsSettings,
    table: Option<&Table>,
) -> Result<Vec<Diagnostic>> {
    // ProxySQL answers `SELECT CONNECTION_ID()` itself, but passes on a statement with more columns.
    let server = client
        .query_row("SELECT VERSION(), CONNECTION_ID()")
        .await?;
    let rows = client.query(SHOW_VARIABLES).await?.rows;
    let pairs = rows.iter().filter_map(|row| row.text(0).zip(row.text(1)));
    let variables = Variables::from_iter(pairs.map(|(name, value)| (name.into(), value.into())));
    let mut diagnostics = vec![
        check_version(server.text(0).unwrap_or_default()),
        check_replication(&variables, is_replica(client).await),
        check_cluster(&variables, table.is_some()),
    ];
    match table {
        None => diagnostics.extend([
            check_proxy(client, server.number(1)).await,
            check_idle_timeout(client).await,
            check_named_locks(client).await,
        ]),
        Some(table) => diagnostics.extend([
            table.diagnostic(table_definition::exists(client, table).await),
            check_durability(&variables),
        ]),
    }
    diagnostics.push(check_tls(tls.mode, client.channel));
    // Some checks take a failed statement for a finding, which it is not if the connection has failed.
    client.query("SELECT 1").await?;
    diagnostics.extend(tls.unused_options.iter().map(|option| {
        Diagnostic::ok("TLS", format!("URL option {option} has no effect"))
            .with_remedy("set ssl-mode to VERIFY_CA or VERIFY_IDENTITY, or remove the option")
    }));
    Ok(diagnostics)
}

fn check_version(version: &str) -> Diagnostic {
    let (name, oldest) = match version.contains("MariaDB") {
        true => ("MariaDB", [10, 0, 2]),
        false => ("MySQL", [5, 7, 5]),
    };
    let numbers = version
        .split(['.', '-'])
        .map_while(|it| it.parse::<u32>().ok());
    let remedy =
        "a session can hold only one lock; upgrade to MySQL 5.7.5, MariaDB 10.0.2 or later";
    Diagnostic::ok("version", format!("{name} {version}"))
        .with_remedy(numbers.lt(oldest).then_some(remedy))
}

/// Whether the server replicates from another. It is `None` if the user may not see that.
async fn is_replica(client: &mut Client) -> Option<bool> {
    // These are for MariaDB, for MySQL from 8.0.22, and for older MySQL.
    for subject in ["ALL SLAVES", "REPLICA", "SLAVE"] {
        if let Ok(result) = client.query(&format!("SHOW {subject} STATUS")).await {
            return Some(!result.rows.is_empty());
        }
    }
    // MariaDB shows this count to every user.
    let running = client.query_row("SHOW GLOBAL STATUS LIKE 'Slaves_running'");
    running.await.ok().map(|row| row.number(1) > 0)
}

fn is_on(variables: &Variables, name: &str) -> bool {
    variables.get(name).is_some_and(|it| !is_off(Some(it)))
}

fn check_replication(variables: &Variables, is_replica: Option<bool>) -> Diagnostic {
    let found = |seen| Diagnostic::ok("replication", seen);
    if is_on(variables, "read_only") || is_on(variables, "innodb_read_only") {
        return found("read-only, so it may be a replica")
            .with_remedy("distlock takes no lock here; put the primary in the URL");
    }
    match is_replica {
        Some(true) => found("a replica that is writable").with_remedy(
            "its primary grants the same locks to other clients; put the primary in the URL, and \
             set read_only here",
        ),
        Some(false) => found("writable, and not a replica"),
        None => found("writable; grant REPLICATION CLIENT to check that it is not a replica"),
    }
}

fn check_cluster(variables: &Variables, is_table: bool) -> Diagnostic {
    let value = |name| variables.get(name).map_or("", String::as_str);
    let has_provider = !["", "none"].contains(&value("wsrep_provider"));
    let is_in_group = !value("group_replication_group_name").is_empty();
    let found = |seen| Diagnostic::ok("cluster", seen);
    let clocks = "each node ends leases by its own clock, so one that is ahead can give two holders; \
                  send every client to one node";
    let with_remedy =
        |seen, remedy| found(seen).with_remedy(if is_table { clocks } else { remedy });
    if has_provider && is_on(variables, "wsrep_on") {
        with_remedy(
            "Galera",
            "each node grants the same lock separately; send every client to one node, or use \
             another store",
        )
    } else if !is_in_group {
        found("none")
    } else if is_on(variables, "group_replication_single_primary_mode") {
        found("Group Replication with one primary")
    } else {
        with_remedy(
            "Group Replication with several primaries",
            "each primary grants the same lock separately; use single-primary mode, or send every \
             client to one member",
        )
    }
}

fn check_durability(variables: &Variables) -> Diagnostic {
    const NAME: &str = "innodb_flush_log_at_trx_commit";
    let value = variables.get(NAME).map_or("unknown", String::as_str);
    let remedy = "a crash can undo a grant and give two holders; set it to 1";
    Diagnostic::ok("durability", format!("{NAME} is {value}"))
        .with_remedy(["0", "2"].contains(&value).then_some(remedy))
}

async fn check_proxy(client: &mut Client, connection_id: u64) -> Diagnostic {
    // ProxySQL answers this statement itself, but only if it is written exactly like this.
    let comment = client.query_row("select @@version_comment limit 1").await;
    let seen = match comment {
        Ok(row) if row.text(0).is_some_and(|it| it.contains("ProxySQL")) => "ProxySQL",
        // The greeting has room for only the low 32 bits.
        _ if connection_id as u32 != client.greeting_id => "the connection id is a proxy's",
        _ => return Diagnostic::ok("proxy", "none seen"),
    };
    Diagnostic::ok("proxy", seen).with_remedy(
        "a proxy that sends clients to different servers lets two of them hold one lock; connect \
         to the primary directly, or route every statement of this user to it",
    )
}

/// Sets `wait_timeout`, which enforces a lock's `ttl`, to a new value and reads it back.
async fn check_idle_timeout(client: &mut Client) -> Diagnostic {
    const READ: &str = "SELECT @@SESSION.wait_timeout";
    let is_applied = async {
        let before = client.query_row(READ).await?.number(0);
        let seconds = if before == 600 { 601 } else { 600 };
        let statement = format!("SET SESSION wait_timeout = {seconds}");
        client.query(&statement).await?;
        Ok::<_, Error>(client.query_row(READ).await?.number(0) == seconds)
    };
    let seen = match is_applied.await {
        Ok(true) => return Diagnostic::ok("ttl", "enforced through wait_timeout"),
        Ok(false) => "SET wait_timeout has no effect".to_owned(),
        Err(error) => error.to_string(),
    };
    Diagnostic::ok("ttl", seen).with_remedy(
        "a stalled holder loses its locks at the proxy's or the server's own timeout, which can be \
         before or long after its ttl; connect to the primary directly",
    )
}

/// Acquires two locks, and checks in another statement that the session has both.
async fn check_named_locks(client: &mut Client) -> Diagnostic {
    let [a, b] = [new_nonce(), new_nonce()].map(|nonce| format!("'dl1/{nonce}'"));
    let are_kept = async {
        let acquire = format!("SELECT GET_LOCK({a}, 0), GET_LOCK({b}, 0)");
        client.query(&acquire).await?;
        let release = format!("SELECT RELEASE_LOCK({a}) + RELEASE_LOCK({b})");
        Ok::<_, Error>(client.query_row(&release).await?.number(0) == 2)
    };
    let seen = match are_kept.await {
        Ok(true) => return Diagnostic::ok("named locks", "kept by the session"),
        Ok(false) => "not kept from one statement to the next".to_owned(),
        Err(error) => error.to_string(),
    };
    Diagnostic::ok("named locks", seen).with_remedy(
        "distlock takes no lock here; connect directly to a server that has GET_LOCK, or turn off \
         the proxy's sharing of sessions",
    )
}

fn check_tls(mode: SslMode, channel: Channel) -> Diagnostic {
    let found = |seen: &str| Diagnostic::ok("TLS", seen);
    let (seen, remedy) = match mode {
        _ if !channel.is_encrypted => (
            "off",
            "anyone on the network can read the traffic and forge a grant; give the server a \
             certificate, and set ssl-mode=VERIFY_IDENTITY",
        ),
        SslMode::VerifyIdentity => return found("on, with the issuer and the host name verified"),
        SslMode::VerifyCa => {
            return found(
                "on, with the issuer verified; VERIFY_CA does not check the host name, so write \
                 ssl-mode=VERIFY_IDENTITY if you rely on that check",
            );
        }
        _ => (
            "on, but unverified",
            "anyone on the network can pose as the server, learn the password and forge a grant; \
             set ssl-ca, and ssl-mode=VERIFY_IDENTITY or VERIFY_CA",
        ),
    };
    match channel {
        Channel {
            is_socket: true, ..
        } => found(&format!("{seen}, over a Unix socket")),
        // Someone who requires TLS on loopback probably reaches the server through a tunnel.
        Channel {
            is_loopback: true, ..
        } if mode != SslMode::Required => found(&format!("{seen}, over loopback")),
        _ => found(seen).with_remedy(remedy),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_with_one_lock_for_each_session_is_too_old() {
        for version in ["5.6.51-log", "5.7.4", "5.5.68-MariaDB", "10.0.1-MariaDB"] {
            assert!(check_version(version).remedy.is_some(), "{version}");
        }
        for version in ["5.7.5", "8.0.36-28", "9.6.0", "10.11.6-MariaDB-0+deb12u1"] {
            assert_eq!(check_version(version).remedy, None, "{version}");
        }
    }

    #[test]
    fn tls_must_be_on_and_verified_unless_the_server_is_local() {
        for (mode, is_encrypted, is_risky) in [
            (SslMode::Disabled, false, true),
            (SslMode::Preferred, false, true),
            (SslMode::Preferred, true, true),
            (SslMode::Required, true, true),
            (SslMode::VerifyCa, true, false),
            (SslMode::VerifyIdentity, true, false),
        ] {
            let has_remedy = |is_socket, is_loopback| {
                let channel = Channel {
                    is_socket,
                    is_loopback,
                    is_encrypted,
                };
                check_tls(mode, channel).remedy.is_some()
            };
            assert_eq!(has_remedy(false, false), is_risky, "{mode:?}");
            assert!(!has_remedy(true, false));
            assert_eq!(has_remedy(false, true), mode == SslMode::Required);
        }
    }
}
