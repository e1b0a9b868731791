//! Examines each host of the URL, for `distlock doctor`. It only reads.

use std::collections::HashSet;

use futures_util::future::join_all;

use super::client::{number_at, text_at};
use super::config::Host;
use super::connect::{Attempt, Connector, Encryption};
use super::pooler::{self, Pooling};
use super::table_definition;
use crate::backend::sql::dialect::table::Table;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;

/// The first version with `idle_session_timeout`, as `server_version_num` shows it.
const MIN_VERSION: u64 = 140_000;

const FACTS: &str = "SELECT current_setting('server_version'), \
    current_setting('server_version_num'), pg_is_in_recovery()::int, \
    extract(epoch FROM pg_postmaster_start_time()), current_setting('distlock.session', true), \
    current_setting('fsync')";

/// What one host has shown.
struct Server {
    version: String,
    version_number: u64,
    is_standby: bool,
    is_writable: bool,
    /// It tells two servers from two routes to the same one.
    start_time: String,
    has_marker: bool,
    pooling: Pooling,
    encryption: Encryption,
    /// Whether it was reached over loopback or a Unix socket.
    is_local: bool,
    /// It is `None` if the locks are session locks.
    table: Option<TableFacts>,
}

/// What matters only if the locks are in a table.
struct TableFacts {
    definition: Diagnostic,
    has_fsync: bool,
}

/// It fails only if no host can be examined. Without a `table`, the locks are session locks.
pub(super) async fn diagnose(
    connector: &Connector,
    table: Option<&Table>,
) -> Result<Vec<Diagnostic>> {
    let attempt = connector.start().await?;
    let hosts = connector.hosts();
    let servers = join_all(hosts.iter().map(|host| examine(&attempt, host, table))).await;
    if let Some(Err(error)) = servers.first()
        && servers.iter().all(Result::is_err)
    {
        return Err(error.clone());
    }
    let writable = servers.iter().flatten().filter(|it| it.is_writable);
    let primaries = HashSet::<_>::from_iter(writable.map(|it| &it.start_time)).len();
    let mut diagnostics = Vec::new();
    for (host, server) in hosts.iter().zip(servers) {
        match server {
            Ok(server) => {
                diagnostics.extend(judge(server, primaries).into_iter().map(|mut diagnostic| {
                    diagnostic.seen += &format!(" at {host}");
                    diagnostic
                }))
            }
            Err(error) => {
                diagnostics.push(Diagnostic::ok("server", error.to_string()).with_remedy(
                    "locks cannot fail over to it; repair it, or remove it from the URL",
                ))
            }
        }
    }
    Ok(diagnostics)
}

async fn examine(attempt: &Attempt<'_>, host: &Host, table: Option<&Table>) -> Result<Server> {
    let opened = attempt.open_host(host).await?;
    let row = attempt
        .in_time(host, opened.client.query_one(FACTS))
        .await?;
    let table = match table {
        None => None,
        Some(table) => {
            let exists = table_definition::exists(&opened.client, table);
            Some(TableFacts {
                definition: table.diagnostic(attempt.in_time(host, exists).await),
                has_fsync: text_at(&row, 5) == "on",
            })
        }
    };
    Ok(Server {
        version: text_at(&row, 0).to_owned(),
        version_number: number_at(&row, 1),
        is_standby: number_at(&row, 2) == 1,
        is_writable: opened.is_writable,
        start_time: text_at(&row, 3).to_owned(),
        has_marker: !text_at(&row, 4).is_empty(),
        pooling: match table {
            // A pooler makes no difference to a table.
            Some(_) => Pooling::None,
            None => pooler::detect(attempt, &opened).await?,
        },
        encryption: opened.encryption,
        is_local: opened.address.is_local(),
        table,
    })
}

/// `primaries` is the number of writable servers among all the hosts.
fn judge(server: Server, primaries: usize) -> Vec<Diagnostic> {
    let version = Diagnostic::ok("version", format!("PostgreSQL {}", server.version));
    let (role, tls) = (judge_role(&server, primaries), judge_tls(&server));
    let Some(table) = server.table else {
        let upgrade =
            "locks fail, since it cannot end a frozen holder's session; upgrade to 14 or later";
        let version = version.with_remedy((server.version_number < MIN_VERSION).then_some(upgrade));
        return vec![version, judge_pooler(&server), role, tls];
    };
    let durability = match table.has_fsync {
        true => Diagnostic::ok("durability", "fsync is on"),
        false => Diagnostic::ok("durability", "fsync is off").with_remedy(
            "a crash of its host can undo a grant and give two holders; turn fsync on",
        ),
    };
    vec![version, table.definition, durability, role, tls]
}

fn judge_pooler(server: &Server) -> Diagnostic {
    let shared = "locks are refused, since clients that share a session would hold them together; \
                  connect directly, use session mode, or keep the locks in a table with table=name";
    let marked = "locks are refused, since the session may be another client's; remove the setting, \
                  or make the pooler run DISCARD ALL between clients";
    let (seen, remedy) = match (server.pooling, server.has_marker) {
        (Pooling::Shared, _) => ("transaction or statement mode", Some(shared)),
        (_, true) => ("distlock.session is already set", Some(marked)),
        (Pooling::Session, false) => ("session mode", None),
        (Pooling::None, false) => ("none", None),
    };
    Diagnostic::ok("pooler", seen).with_remedy(remedy)
}

fn judge_role(server: &Server, primaries: usize) -> Diagnostic {
    let standby = "locks are refused, since a standby's do not exclude its primary's; put the \
                   primary in the URL";
    let read_only = "locks are refused, as on a standby; turn off default_transaction_read_only";
    let several = "each writable server grants the same lock, so there can be two holders; list \
                   only one primary and its standbys";
    let (seen, remedy) = match (server.is_writable, server.is_standby) {
        (true, _) => ("primary", (primaries > 1).then_some(several)),
        (false, true) => ("standby", (primaries == 0).then_some(standby)),
        (false, false) => ("read-only", (primaries == 0).then_some(read_only)),
    };
    Diagnostic::ok("replication", seen).with_remedy(remedy)
}

fn judge_tls(server: &Server) -> Diagnostic {
    let off = "anyone on the network can read the session, and release its locks; turn on ssl at \
               the server, and set sslmode=verify-full";
    let unverified = "an impostor can pose as the server, and grant any lock; set \
                      sslmode=verify-full, with sslrootcert if the CA is private";
    let is_remote = !server.is_local;
    let (seen, remedy) = match server.encryption {
        Encryption::Off => ("off", is_remote.then_some(off)),
        Encryption::Optional => ("on, but not required", is_remote.then_some(unverified)),
        // Someone who requires TLS on loopback probably reaches the server through a tunnel.
        Encryption::Unverified => ("on, but unverified", Some(unverified)),
        Encryption::Verified => ("on, verified", None),
    };
    Diagnostic::ok("TLS", seen).with_remedy(remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The integration tests have neither an old server nor a remote one.
    #[test]
    fn an_old_version_and_weak_tls_on_a_network_are_problems() {
        let problems = |version_number, encryption, is_local| {
            let server = Server {
                version: String::new(),
                version_number,
                is_standby: false,
                is_writable: true,
                start_time: String::new(),
                has_marker: false,
                pooling: Pooling::None,
                encryption,
                is_local,
                table: None,
            };
            let problems = judge(server, 1)
                .into_iter()
                .filter(|it| it.remedy.is_some());
            Vec::from_iter(problems.map(|it| it.topic))
        };
        assert_eq!(problems(140_000, Encryption::Verified, false), [""; 0]);
        assert_eq!(problems(130_020, Encryption::Verified, false), ["version"]);
        for weak in [Encryption::Off, Encryption::Optional] {
            assert_eq!(problems(180_000, weak, false), ["TLS"]);
            assert_eq!(problems(180_000, weak, true), [""; 0]);
        }
    }
}
