//! What a server's setup means for locks.

use futures_util::future::join_all;
use redis::Value;

use super::connection::{Hearing, refused};
use super::names::{Names, slot};
use super::node::{Lane, Node};
use super::pipeline::{Manner, Payload};
use super::promise::Failure;
use super::server::{Server, risky_policy};
use crate::error::{ErrorKind, Result};
use crate::finding::Finding;

/// Commands that a form needs, with `K` for a key. The first makes that a string with a short
/// life, so that the others change nothing.
const ALWAYS: &str = "set K x PX 1000, pttl K, pexpire K 1000, time, scan 0 COUNT 1";
pub(super) const UNSCRIPTED: &str = "mget K, watch K, unwatch, multi, exec";
pub(super) const SCRIPTED: &str = "eval return 0, evalsha 0 0, get K, mget K, append K x, \
    exists K, publish K x, rpush K x, lpop K, lindex K 0, lset K 0 x, lpos K x, lrem K 0 x, \
    lrange K 0 0, zadd K 0 x, zrem K x, zscore K x, zcard K, zrange K 0 0, \
    zrangebyscore K 0 0, zremrangebyscore K 0 0, pexpireat K 1";
pub(super) const REDISSON: &str =
    "eval return 0, get K, type K, hset K x x, hexists K x, hkeys K, hdel K x";

pub(super) async fn examine(server: &Server, names: &Names, needs: &str) -> Result<Vec<Finding>> {
    let key = names.lock(&format!("distlock-doctor:{}", uuid::Uuid::new_v4()));
    let home = server.router.node(slot(&key)).await?;
    let nodes = server.router.topology.nodes();
    let settings = nodes
        .iter()
        .map(|node| settings(node, server.is_replicated));
    let mut findings: Vec<_> = join_all(settings).await.into_iter().flatten().collect();
    findings.push(permissions(&home, &key, needs).await?);
    Ok(findings)
}

async fn settings(node: &Node, waits_for_replicas: bool) -> Vec<Finding> {
    let finding = |topic, seen: &str, remedy: Option<&str>| Finding {
        topic,
        seen: format!("{seen} at {}", node.target.endpoint),
        remedy: remedy.map(str::to_owned),
    };
    let info = match node.info("default").await {
        Ok(info) => info,
        Err(error) if error.is_outage() => {
            return vec![finding("server", "no answer", Some("bring it back"))];
        }
        Err(_) => {
            let remedy = "grant +info, to have its version, eviction and replication checked";
            return vec![finding("server", "INFO is denied", Some(remedy))];
        }
    };
    let field = |name| info.get::<String>(name).unwrap_or_default();
    let number = field("redis_version");
    let version: Vec<u32> = number.split('.').flat_map(str::parse).collect();
    let name = match info.get::<String>("valkey_version") {
        Some(number) => format!("Valkey {number}"),
        None => format!("Redis {number}"),
    };
    let replicas: u32 = info.get("connected_slaves").unwrap_or(0);
    let replication = match (field("role") == "master", replicas, waits_for_replicas) {
        (false, ..) => Some("this is a replica; put the primary in the URL"),
        (_, 0, true) => Some("the URL's replicas= cannot be met; attach a replica"),
        (_, 1.., false) => Some("a failover can lose a lock; add replicas=N to the URL, or fence"),
        _ => None,
    };
    vec![
        finding(
            "version",
            &name,
            (version < vec![6, 2]).then_some("upgrade to 6.2 or later"),
        ),
        finding(
            "eviction",
            &format!(
                "{}, maxmemory {}",
                field("maxmemory_policy"),
                field("maxmemory")
            ),
            risky_policy(&info)
                .map(|_| "a held lock can be evicted; set maxmemory-policy noeviction"),
        ),
        finding("replication", &format!("{replicas} replicas"), replication),
    ]
}

async fn permissions(node: &Node, key: &[u8], needs: &str) -> Result<Finding> {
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
    Ok(Finding {
        topic: "permissions",
        seen: match grants.len() {
            0 => "none missing".to_owned(),
            count => format!("{count} missing"),
        },
        remedy: (!grants.is_empty()).then(|| format!("ACL SETUSER <user> {}", grants.join(" "))),
    })
}
