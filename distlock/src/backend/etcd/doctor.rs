//! Checks a cluster and the access to the prefix, for `distlock doctor`.

use std::collections::HashSet;

use futures_util::future::join_all;

use super::config::Config;
use super::grpc::{Cause, Connection};
use super::leases::MIN_LEASE;
use super::proto::{LeaseGrantRequest, MemberListRequest, RangeRequest, StatusRequest, TxnRequest};
use super::store::Store;
use super::txn;
use crate::backend::timeout::with_timeout;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;

/// A cluster that has this many revisions, and has never been compacted, probably never will be.
const MANY_REVISIONS: i64 = 100_000;

pub(super) async fn diagnose(store: &Store) -> Result<Vec<Diagnostic>> {
    let (client, config) = (&store.client, &store.client.config);
    let mut diagnostics = vec![check_access(store).await?, check_tls(config)];
    diagnostics.extend(check_endpoints(store).await);
    // A cluster may keep each of these from this user.
    if let Ok(status) = client.call(StatusRequest {}).await {
        diagnostics.push(Diagnostic::ok(
            "version",
            format!("etcd {}", status.version),
        ));
        diagnostics.push(check_alarms(&status.errors));
    }
    if let Ok(list) = client.call(MemberListRequest {}).await {
        diagnostics.push(check_members(list.members.len(), config.endpoints.len()));
    }
    if let Ok(lease) = client.call(LeaseGrantRequest { ttl: 1 }).await {
        diagnostics.push(check_shortest_lease(lease.ttl));
    }
    diagnostics.extend(check_compaction(store).await);
    Ok(diagnostics)
}

/// The transaction needs the rights to read and to write, and changes nothing.
async fn check_access(store: &Store) -> Result<Diagnostic> {
    let (key, prefix) = (store.names.unused(), &store.names.prefix);
    let request = TxnRequest {
        compare: vec![txn::created_at(&key, 0)],
        success: vec![txn::delete(&key)],
        failure: Vec::new(),
    };
    match store.client.call(request).await {
        Ok(_) => Ok(Diagnostic::ok(
            "access",
            format!("the keys under {prefix:?} can be read and written"),
        )),
        Err(failure) if failure.error.to_string().contains("permission denied") => {
            let remedy = format!(
                "give the user a role, and run `etcdctl role grant-permission ROLE --prefix=true \
                 readwrite {prefix:?}`"
            );
            let seen = format!("the keys under {prefix:?} are denied");
            Ok(Diagnostic::ok("access", seen).with_remedy(&*remedy))
        }
        Err(failure) => Err(failure.error),
    }
}

fn check_tls(config: &Config) -> Diagnostic {
    match config.tls.as_ref().map(|tls| tls.is_verified) {
        Some(true) => Diagnostic::ok("TLS", "verified"),
        Some(false) => Diagnostic::ok("TLS", "not verified").with_remedy(
            "anyone on the network can pose as the server and read the password; replace \
             tls_verify=off with ca=, and with tls_name= if the name differs",
        ),
        None => Diagnostic::ok("TLS", "off"),
    }
}

/// Connects to each endpoint on its own, since a request would just avoid one that fails.
async fn check_endpoints(store: &Store) -> Vec<Diagnostic> {
    let config = &store.client.config;
    let ask = |index: usize| async move {
        let exchange = async {
            let mut connection = Connection::open(config.clone(), index).await?;
            connection.log_in().await?;
            let reply = connection.call(txn::only(&store.names.unused())).await;
            let cluster = reply.ok().map(|reply| reply.header.cluster_id);
            Ok((cluster, connection.is_logged_in()))
        };
        let endpoint = config.endpoints[index].to_string();
        with_timeout(config.request_timeout, &endpoint, exchange).await
    };
    let (mut diagnostics, mut clusters, mut is_logged_in) = (Vec::new(), HashSet::new(), false);
    for answer in join_all((0..config.endpoints.len()).map(ask)).await {
        match answer {
            Ok((cluster, has_token)) => {
                clusters.extend(cluster);
                is_logged_in |= has_token;
            }
            Err(error) => diagnostics.push(
                Diagnostic::ok("endpoint", error.to_string())
                    .with_remedy("repair that member, or remove it from the URL"),
            ),
        }
    }
    if clusters.len() > 1 {
        let seen = format!("the endpoints belong to {} clusters", clusters.len());
        let remedy = "each can grant the same lock; name only the members of one";
        diagnostics.push(Diagnostic::ok("cluster", seen).with_remedy(remedy));
    }
    let login = match is_logged_in {
        true => "by password",
        false => "no password is used",
    };
    diagnostics.push(Diagnostic::ok("login", login));
    diagnostics
}

fn check_alarms(alarms: &[String]) -> Diagnostic {
    match alarms {
        [] => Diagnostic::ok("alarms", "none"),
        _ => Diagnostic::ok("alarms", alarms.join(", ").trim()).with_remedy(
            "no lock can be acquired or renewed; for NOSPACE, compact and defragment, and then run \
             `etcdctl alarm disarm`",
        ),
    }
}

fn check_members(members: usize, endpoints: usize) -> Diagnostic {
    let remedy =
        "leases end if that one is down; name every member, unless the name stands for them all";
    Diagnostic::ok("members", format!("{members}, and {endpoints} in the URL"))
        .with_remedy((members > 1 && endpoints == 1).then_some(remedy))
}

fn check_shortest_lease(seconds: i64) -> Diagnostic {
    let remedy = "a killed holder's lock lasts that long even if its ttl is shorter; lower \
                  --election-timeout, or use no shorter ttl";
    let is_long = seconds > MIN_LEASE.as_secs().cast_signed();
    Diagnostic::ok("shortest lease", format!("{seconds}s")).with_remedy(is_long.then_some(remedy))
}

async fn check_compaction(store: &Store) -> Option<Diagnostic> {
    let oldest = RangeRequest {
        revision: 1,
        ..txn::only(&store.names.unused())
    };
    match store.client.call(oldest).await {
        Ok(reply) => {
            let revisions = reply.header.revision;
            let remedy = "every acquire and renewal adds to the history until the database is full; \
                          set --auto-compaction-retention";
            let seen = format!("never compacted, at revision {revisions}");
            let is_long = revisions >= MANY_REVISIONS;
            Some(Diagnostic::ok("history", seen).with_remedy(is_long.then_some(remedy)))
        }
        Err(failure) => {
            (failure.cause == Cause::Compacted).then(|| Diagnostic::ok("history", "compacted"))
        }
    }
}
