//! Checks an ensemble and the access to the root node, for `distlock doctor`.

use zookeeper_client::Error::{NoAuth, NoNode};
use zookeeper_client::{Client, Permission};

use super::sessions::{ADMIN_TIMEOUT, Sessions, store_error};
use crate::types::diagnostic::Diagnostic;
use crate::types::error::Result;

pub(super) async fn diagnose(sessions: &Sessions, client: &Client) -> Result<Vec<Diagnostic>> {
    let mut diagnostics = vec![check_timeout(client), check_access(sessions, client).await?];
    // An ensemble may keep its configuration from this user.
    if let Ok((config, _)) = client.get_config().await {
        let hosts = sessions.hosts.split(',').count();
        diagnostics.push(check_ensemble(&String::from_utf8_lossy(&config), hosts));
    }
    Ok(diagnostics)
}

fn check_timeout(client: &Client) -> Diagnostic {
    let granted = client.session_timeout();
    let seen = format!("{granted:?} granted, of {ADMIN_TIMEOUT:?} requested");
    let remedy = match granted.cmp(&ADMIN_TIMEOUT) {
        std::cmp::Ordering::Less => {
            Some("a lease lasts for at most two thirds of that; raise maxSessionTimeout")
        }
        std::cmp::Ordering::Equal => None,
        std::cmp::Ordering::Greater => {
            Some("a killed holder's lock outlasts its ttl; lower minSessionTimeout")
        }
    };
    Diagnostic::ok("session timeout", seen).with_remedy(remedy)
}

async fn check_access(sessions: &Sessions, client: &Client) -> Result<Diagnostic> {
    let root = &sessions.root;
    let is_open = match client.get_acl(root).await {
        Ok((acl, _)) => {
            let mut to_anyone = acl.iter().filter(|entry| entry.scheme() == "world");
            to_anyone.any(|entry| entry.permission().has(Permission::DELETE))
        }
        Err(NoNode) => !sessions.has_login(),
        Err(NoAuth) => {
            let remedy =
                "log in as a user that its ACL lists; each password counts as another user";
            return Ok(Diagnostic::ok("access", format!("{root} is denied")).with_remedy(remedy));
        }
        Err(cause) => return Err(store_error(cause)),
    };
    let who = if is_open {
        "every client"
    } else {
        "some users"
    };
    let seen = format!("{root} is open to {who}, and the connection is not encrypted");
    Ok(Diagnostic::ok("access", seen))
}

/// `config` has a line `server.N=...` for each member, and is empty on a server that runs alone.
fn check_ensemble(config: &str, hosts_in_url: usize) -> Diagnostic {
    let members = config.lines().filter(|it| it.starts_with("server."));
    let members = members.count().max(1);
    let remedy =
        "leases end if that one is down; name every server, unless the name stands for them all";
    Diagnostic::ok(
        "ensemble",
        format!("{members} servers, {hosts_in_url} in the URL"),
    )
    .with_remedy((members > 1 && hosts_in_url == 1).then_some(remedy))
}
