//! What a server's setup means for locks.

use futures_util::future::join_all;
use redis::{InfoDict, Value};

use crate::backend::redis::connection::errors::refused;
use crate::backend::redis::connection::handshake::Hearing;
use crate::backend::redis::connection::pipeline::{Manner, Payload};
use crate::backend::redis::connection::reply::Failure;
use crate::backend::redis::deployment::node::{Lane, Node};
use crate::backend::redis::deployment::{Server, risky_policy};
use crate::backend::redis::protocol::keys::{Names, slot};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{ErrorKind, Result};

/// Commands that a form needs, with `K` for a key. The first makes that a string with a short
/// life, so that the others change nothing.
const ALWAYS: &str = "set K x PX 1000, pttl K, pexpire K 1000, time, scan 0 COUNT 1";
pub(crate) const UNSCRIPTED: &str = "mget K, watch K, unwatch, multi, exec";
pub(crate) const SCRIPTED: &str = "eval return 0, evalsha 0 0, get K, mget K, \
    exists K, publish K x, rpush K x, lpop K, lindex K 0, lset K 0 x, lpos K x, lrem K 0 x, \
    lrange K 0 0, zadd K 0 x, zrem K x, zscore K x, zcard K, zrange K 0 0, \
    zrangebyscore K 0 0, zremrangebyscore K 0 0, pexpireat K 1";
pub(crate) const REDISSON: &str =
    "eval return 0, get K, type K, hset K x x, hexists K x, hkeys K, hdel K x";

pub(crate) async fn diagnose(
    server: &Server,
    names: &Names,
    needs: &str,
) -> Result<Vec<Diagnostic>> {
    let key = names.lock(&format!("distlock-doctor:{}", uuid::Uuid::new_v4()));
    let home = server.router.node(slot(&key)).await?;
    let nodes = server.router.topology.nodes();
    let settings = nodes
        .iter()
        .map(|node| settings(node, server.is_replicated, needs != UNSCRIPTED));
    let mut findings: Vec<_> = join_all(settings).await.into_iter().flatten().collect();
    findings.push(permissions(&home, &key, needs).await?);
    Ok(findings)
}

async fn settings(node: &Node, waits_for_replicas: bool, uses_scripts: bool) -> Vec<Diagnostic> {
    let mut findings = match node.info(None).await {
        Ok(info) => judge(&info, waits_for_replicas, uses_scripts),
        Err(error) if error.is_transient() => {
            vec![finding("server", "no answer", Some("bring it back"))]
        }
        Err(_) => {
            let remedy = "grant +info, to have its version, eviction and replication checked";
            vec![finding("server", "INFO is denied", Some(remedy))]
        }
    };
    for finding in &mut findings {
        finding.seen += &format!(" at {}", node.target.endpoint);
    }
    findings
}

fn finding(topic: &'static str, seen: &str, remedy: Option<&str>) -> Diagnostic {
    Diagnostic {
        topic,
        seen: seen.to_owned(),
        remedy: remedy.map(str::to_owned),
    }
}

fn judge(info: &InfoDict, waits_for_replicas: bool, uses_scripts: bool) -> Vec<Diagnostic> {
    let field = |name| info.get::<String>(name).unwrap_or_default();
    let (name, upgrade) = version(info);
    let replicas: u32 = info.get("connected_slaves").unwrap_or(0);
    let replication = match (field("role") == "master", replicas, waits_for_replicas) {
        (false, ..) => Some("this is a replica; put the primary in the URL"),
        (_, 0, true) => Some("the URL's replicas= cannot be met; attach a replica"),
        (_, 1.., false) => Some("a failover can lose a lock; add replicas=N to the URL, or fence"),
        _ => None,
    };
    let mut findings = vec![
        finding("version", &name, upgrade),
        finding(
            "eviction",
            &match info.get::<String>("maxmemory_policy") {
                Some(policy) => format!("{policy}, maxmemory {}", field("maxmemory")),
                None => "no policy".to_owned(),
            },
            risky_policy(info)
                .map(|_| "a held lock can be evicted; set maxmemory-policy noeviction"),
        ),
        finding("replication", &format!("{replicas} replicas"), replication),
    ];
    // Garnet does not show the setting, so it can only be named.
    if uses_scripts && info.contains_key(&"garnet_version") {
        let remedy = "a lock can be granted twice; start Garnet with --lua-transaction-mode";
        findings.push(finding("scripts", "not atomic by default", Some(remedy)));
    }
    findings
}

/// The server's name and version, and what to do if it is too old.
fn version(info: &InfoDict) -> (String, Option<&'static str>) {
    // Each of these also gives a `redis_version`, which says little of what it can do.
    let own_name = ["Valkey", "Kvrocks", "Garnet"].iter().find_map(|name| {
        let number: String = info.get(&format!("{}_version", name.to_lowercase()))?;
        Some((format!("{name} {number}"), None))
    });
    own_name.unwrap_or_else(|| {
        let number: String = info.get("redis_version").unwrap_or_default();
        let parts: Vec<u32> = number.split('.').flat_map(str::parse).collect();
        let upgrade = (parts < vec![6, 2]).then_some("upgrade to 6.2 or later");
        (format!("Redis {number}"), upgrade)
    })
}

async fn permissions(node: &Node, key: &[u8], needs: &str) -> Result<Diagnostic> {
    let lines = [ALWAYS, needs, "del K"]
        .into_iter()
        .flat_map(|list| list.split(", "));
    let (words, commands): (Vec<_>, Vec<_>) = lines
        .map(|line| {
            let mut command = redis::Cmd::new();
            for word in line.split(' ') {
                command.arg(if word == "K" { key } else { word.as_bytes() });
            }
            (line.split(' ').next().unwrap_or_default(), command)
        })
        .unzip();
    let link = node.link(Lane::Main, None)?;
    let replies = link.submit(Payload::Commands(commands), Manner::default());
    let replies = replies.await.map_err(Failure::into_error)?;

    let mut grants = Vec::new();
    for (word, reply) in words.iter().zip(replies.as_sequence().unwrap_or_default()) {
        let Value::ServerError(refusal) = reply else {
            continue;
        };
        let details = refusal.details().unwrap_or_default();
        let grant = match refused(link.endpoint(), refusal).kind() {
            ErrorKind::Config if details.contains("channel") => "&<prefix>*".to_owned(),
            ErrorKind::Config if details.contains("key") => "~<prefix>*".to_owned(),
            ErrorKind::Config => format!("+{word}"),
            _ => continue,
        };
        grants.extend((!grants.contains(&grant)).then_some(grant));
    }
    if node.listens() && link.hearing() == Some(Hearing::Nothing) {
        grants.push("+subscribe".to_owned());
    }
    Ok(Diagnostic {
        topic: "permissions",
        seen: match grants.len() {
            0 => "none missing".to_owned(),
            count => format!("{count} missing"),
        },
        remedy: (!grants.is_empty()).then(|| format!("ACL SETUSER <user> {}", grants.join(" "))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn garnet_is_told_to_make_its_scripts_atomic() {
        let info = InfoDict::new("garnet_version:1.0.50\r\nredis_version:7.2.5\r\nrole:master");
        let remedies = |uses_scripts| {
            let findings = judge(&info, false, uses_scripts).into_iter();
            String::from_iter(findings.filter_map(|finding| finding.remedy))
        };
        assert!(remedies(true).contains("--lua-transaction-mode"));
        assert_eq!(remedies(false), "");
    }
}
