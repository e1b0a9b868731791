//! Checks a deployment's settings and the user's permissions, for `distlock doctor`.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use redis::{InfoDict, Value, from_redis_value_ref};

use super::connection_check::check_connection;
use crate::backend::redis::connection::{Payload, PubSubMode, SendError, SendFlags, command_error};
use crate::backend::redis::deployment::{
    ConnectionRole, Deployment, Node, risky_eviction_policy, unexpected_reply,
};
use crate::backend::redis::protocol::{KeySpace, slot};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{ErrorKind, Result};

/// Sample calls of the commands that every backend needs. Each list below adds those of one
/// backend. `K` stands for a scratch key.
///
/// The first call makes that key a string that soon expires. The calls for lists, sets and hashes
/// then fail on its type, which shows that they are permitted and changes nothing.
const COMMON_COMMANDS: &str = "set K x PX 1000, pttl K, pexpire K 1000, time, scan 0 COUNT 1";

pub(crate) const NO_SCRIPTS_COMMANDS: &str = "mget K, watch K, unwatch, multi, exec";

pub(crate) const NATIVE_COMMANDS: &str = "eval return 0, evalsha 0 0, get K, mget K, \
    exists K, publish K x, rpush K x, lpop K, lindex K 0, lset K 0 x, lpos K x, lrem K 0 x, \
    lrange K 0 0, zadd K 0 x, zrem K x, zscore K x, zcard K, zrange K 0 0, \
    zrangebyscore K 0 0, zremrangebyscore K 0 0, pexpireat K 1";

pub(crate) const REDISSON_COMMANDS: &str =
    "eval return 0, get K, type K, hset K x x, hexists K x, hkeys K, hdel K x";

/// How many keys are used to find the shards behind a proxy.
const SHARD_SAMPLES: usize = 256;

/// Checks the settings of every primary, and on one of them the permission for `commands_needed`.
pub(crate) async fn diagnose(
    deployment: &Deployment,
    keyspace: &KeySpace,
    commands_needed: &str,
) -> Result<Vec<Diagnostic>> {
    let key = keyspace.lock(&format!("distlock-doctor:{}", uuid::Uuid::new_v4()));
    let node = deployment.router.node(slot(&key)).await?;
    let nodes = deployment.router.topology.nodes();
    let uses_scripts = commands_needed != NO_SCRIPTS_COMMANDS;
    let judge = |info: &InfoDict| check_info(info, deployment.is_replicated, uses_scripts);
    let server_info = node.ping().await?;
    let mut diagnostics = check_connection(&node, &server_info, deployment);
    if server_info.proxy.is_some() {
        diagnostics.extend(check_shards(&node, keyspace, judge).await);
        return Ok(diagnostics);
    }
    let checks = nodes.iter().map(async |node| {
        let found = node.info(None).await.map(|info| judge(&info));
        at_server(found, &node.target.endpoint.to_string())
    });
    diagnostics.extend(join_all(checks).await.into_iter().flatten());
    diagnostics.push(check_permissions(&node, &key, commands_needed).await?);
    Ok(diagnostics)
}

/// Judges each server behind a sharding proxy. The proxy has no `INFO` of its shards, but it sends a script
/// to the shard of its key, so many keys reach every shard of any usual number.
async fn check_shards(
    node: &Node,
    keyspace: &KeySpace,
    judge: impl Fn(&InfoDict) -> Vec<Diagnostic>,
) -> Vec<Diagnostic> {
    let requests = (0..SHARD_SAMPLES).map(async |_| {
        let mut script = redis::cmd("EVAL");
        // The connection expects a script to reply with a number or an array.
        script.arg("return { redis.call('INFO') }").arg(1);
        script.arg(keyspace.lock(&uuid::Uuid::new_v4().to_string()));
        let reply = node.query(vec![script]).await?.pop().unwrap_or_default();
        let (info,): (InfoDict,) =
            from_redis_value_ref(&reply).map_err(|_| unexpected_reply(&reply))?;
        Ok(info)
    });
    let mut shards = BTreeMap::new();
    for info in join_all(requests).await {
        let field = |name| info.as_ref().ok()?.get::<String>(name);
        shards.insert(
            (field("tcp_port"), field("run_id")),
            info.map(|it| judge(&it)),
        );
    }
    let diagnostics = shards.into_iter().map(|((port, _), found)| match port {
        Some(port) => at_server(found, &format!("a shard on port {port}")),
        None => at_server(found, "a shard"),
    });
    diagnostics.flatten().collect()
}

/// Names the server in what was found there, or reports why nothing was.
fn at_server(found: Result<Vec<Diagnostic>>, server: &str) -> Vec<Diagnostic> {
    let mut diagnostics = match found {
        Ok(diagnostics) => diagnostics,
        Err(error) if error.is_transient() => {
            vec![diagnostic("server", "no answer", Some("bring it back"))]
        }
        Err(_) => {
            let remedy = "grant +info, to have its version, eviction and replication checked";
            vec![diagnostic("server", "INFO is denied", Some(remedy))]
        }
    };
    for diagnostic in &mut diagnostics {
        diagnostic.seen += &format!(" at {server}");
    }
    diagnostics
}

fn diagnostic(topic: &'static str, seen: &str, remedy: Option<&str>) -> Diagnostic {
    Diagnostic::ok(topic, seen).with_remedy(remedy)
}

/// Judges the version, the eviction policy and the replication that a reply to `INFO` shows.
fn check_info(info: &InfoDict, waits_for_replicas: bool, uses_scripts: bool) -> Vec<Diagnostic> {
    let field = |name| info.get::<String>(name).unwrap_or_default();
    let (name, upgrade) = version(info);
    let replicas: u32 = info.get("connected_slaves").unwrap_or(0);
    let replication = match (field("role") == "master", replicas, waits_for_replicas) {
        (false, ..) => Some("this is a replica; put the primary in the URL"),
        (_, 0, true) => Some("the URL's replicas= cannot be met; attach a replica"),
        (_, 1.., false) => Some("a failover can lose a lock; add replicas=N to the URL, or fence"),
        _ => None,
    };
    let mut diagnostics = vec![
        diagnostic("version", &name, upgrade),
        diagnostic(
            "eviction",
            &match info.get::<String>("maxmemory_policy") {
                Some(policy) => format!("{policy}, maxmemory {}", field("maxmemory")),
                None => "no policy".to_owned(),
            },
            risky_eviction_policy(info)
                .map(|_| "a held lock can be evicted; set maxmemory-policy noeviction"),
        ),
        diagnostic("replication", &format!("{replicas} replicas"), replication),
    ];
    // Garnet does not report whether its scripts are atomic, so this advice is always given.
    if uses_scripts && info.contains_key(&"garnet_version") {
        let remedy = "a lock can be granted twice; start Garnet with --lua-transaction-mode";
        diagnostics.push(diagnostic("scripts", "not atomic by default", Some(remedy)));
    }
    diagnostics
}

/// The server's name and version, and the remedy if it is too old.
fn version(info: &InfoDict) -> (String, Option<&'static str>) {
    // These servers also report a `redis_version`, which says little about what they support.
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

/// Runs each sample call on `key`, and turns each denial into the ACL rule that would allow it.
async fn check_permissions(node: &Node, key: &[u8], commands_needed: &str) -> Result<Diagnostic> {
    let lines = [COMMON_COMMANDS, commands_needed, "del K"]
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
    let connection = node.connection(ConnectionRole::Shared, None)?;
    let replies = connection.submit(Payload::Commands(commands), SendFlags::default());
    let replies = replies.await.map_err(SendError::into_error)?;

    let mut rules = Vec::new();
    for (word, reply) in words.iter().zip(replies.as_sequence().unwrap_or_default()) {
        let Value::ServerError(server_error) = reply else {
            continue;
        };
        let details = server_error.details().unwrap_or_default();
        let rule = match command_error(connection.endpoint(), server_error).kind() {
            ErrorKind::Config if details.contains("channel") => "&<prefix>*".to_owned(),
            ErrorKind::Config if details.contains("key") => "~<prefix>*".to_owned(),
            ErrorKind::Config => format!("+{word}"),
            _ => continue,
        };
        rules.extend((!rules.contains(&rule)).then_some(rule));
    }
    if node.subscribes() && connection.pubsub_mode() == Some(PubSubMode::Disabled) {
        rules.push("+subscribe".to_owned());
    }
    Ok(Diagnostic {
        topic: "permissions",
        seen: match rules.len() {
            0 => "none missing".to_owned(),
            count => format!("{count} missing"),
        },
        remedy: (!rules.is_empty()).then(|| format!("ACL SETUSER <user> {}", rules.join(" "))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn garnet_is_told_to_make_its_scripts_atomic() {
        let info = InfoDict::new("garnet_version:1.0.50\r\nredis_version:7.2.5\r\nrole:master");
        let remedies = |uses_scripts| {
            let diagnostics = check_info(&info, false, uses_scripts).into_iter();
            String::from_iter(diagnostics.filter_map(|diagnostic| diagnostic.remedy))
        };
        assert!(remedies(true).contains("--lua-transaction-mode"));
        assert_eq!(remedies(false), "");
    }
}
