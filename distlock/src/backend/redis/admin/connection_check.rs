//! Reports what lies between distlock and a server, for `distlock doctor`: TLS, a proxy, and the protocol.

use crate::backend::redis::connection::ServerInfo;
use crate::backend::redis::deployment::{Deployment, Node};
use crate::types::diagnostic::Diagnostic;

/// `server` is what a handshake with `node` has just found.
pub(super) fn check_connection(
    node: &Node,
    server: &ServerInfo,
    deployment: &Deployment,
) -> Vec<Diagnostic> {
    let endpoint = &node.target.endpoint;
    let mut diagnostics = Vec::new();
    let mut report = |topic, seen: &str, remedy: Option<&str>| {
        diagnostics
            .push(Diagnostic::ok(topic, format!("{seen} at {endpoint}")).with_remedy(remedy));
    };

    #[cfg(feature = "tls")]
    match node.target.options.tls.as_ref().map(|tls| tls.is_verified) {
        Some(true) => report("TLS", "verified", None),
        Some(false) => {
            let remedy = "anyone on the network can pose as the server and read the password; \
                          replace tls_verify=off with ca=, and with tls_name= if the name differs";
            report("TLS", "not verified", Some(remedy));
        }
        None => {}
    }

    let protocol = if server.has_resp3 { "RESP3" } else { "RESP2" };
    report("protocol", protocol, None);
    if let Some(proxy) = server.proxy {
        let remedy = "if it moves keys to another shard, there can be two holders; never let it eject a \
                      shard, and stop all holders before you change its shards. It also hides a writable \
                      replica, and has no list, replicas= or restart_grace=. To regain those, connect to a \
                      server directly";
        report("proxy", &proxy.to_string(), Some(remedy));
    } else if node.target.checks.role && !server.knows_role() {
        let remedy = "a replica that accepts writes would grant locks too; allow HELLO or ROLE";
        report("role", "unknown, perhaps behind a proxy,", Some(remedy));
    }
    if node.subscribes() && !deployment.notifications.are_available() {
        let remedy = "waiters poll, and are not served in order; connect to a server directly, as a \
                      user that may subscribe";
        report("pub/sub", "not available", Some(remedy));
    }
    diagnostics
}
