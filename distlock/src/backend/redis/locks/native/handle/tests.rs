//! Tests when a release starts the late-acquire cleanup. No server is needed, because the tests
//! only build requests and decide by themselves which of them get a reply.

use futures_util::FutureExt;

use super::*;
use crate::backend::login::Login;
use crate::backend::redis::config::{ConnectOptions, Endpoint};
use crate::backend::redis::deployment::{
    ConnectionRole, ContentionHint, NodeFactory, Router, Single,
};
use crate::backend::redis::protocol::KeySpace;

/// A handle, and two connections to a Unix socket that does not exist.
fn fixture() -> (NativeHandle, [Arc<Connection>; 2]) {
    let timeout = Duration::from_secs(1);
    let factory = NodeFactory {
        options: ConnectOptions {
            login: Arc::new(Login::fixed(Default::default())),
            database: 0,
            timeout,
            #[cfg(feature = "tls")]
            tls: None,
        },
        checks: Default::default(),
        notifications: Arc::default(),
        channel: None,
        replication: None,
    };
    let path = std::env::temp_dir().join(format!("distlock-{}", uuid::Uuid::new_v4()));
    let node = factory.node(Endpoint::Unix(path));
    let roles = [ConnectionRole::Shared, ConnectionRole::Blocking];
    let connections = roles.map(|role| node.connection(role, None).unwrap());
    let topology = Arc::new(Single(node));
    let deployment = Arc::new(Deployment {
        router: Router { topology, timeout },
        notifications: factory.notifications,
        contention_hint: ContentionHint::new(),
        is_replicated: false,
        is_redlock_member: true,
        restart_grace: None,
        has_warned: Arc::default(),
    });
    let keyspace = KeySpace::new(String::new());
    let handle = NativeHandle {
        deployment,
        ttl_ms: 1000,
        initial_expiry_ms: 1000,
        in_flight: InFlightAcquires::new(LockOwner::new(
            &keyspace,
            &"k".into(),
            1,
            Mode::Exclusive,
        )),
        state: Mutex::default(),
    };
    (handle, connections)
}

/// Starts an acquire whose caller never reads the reply.
fn start_acquire(handle: &NativeHandle, connection: &Connection) -> Op {
    match handle.acquire_payload(connection, OpKind::Vote, IfBusy::GiveUp) {
        Payload::Op(op) => op,
        _ => unreachable!("an acquire is an operation"),
    }
}

fn release_starts_cleanup(handle: &NativeHandle, connection: &Connection) -> bool {
    handle.release_payload(connection, OpKind::Release, Duration::ZERO);
    // Only the cleanup keeps a second reference.
    Arc::strong_count(&handle.deployment) > 1
}

#[tokio::test]
async fn a_release_is_repeated_only_if_the_acquire_is_on_another_connection() {
    let (handle, [first, second]) = fixture();
    start_acquire(&handle, &first);
    assert!(!release_starts_cleanup(&handle, &first));
    assert!(release_starts_cleanup(&handle, &second));
}

#[tokio::test]
async fn an_unread_reply_does_not_hide_an_earlier_acquire_in_flight() {
    let (handle, [first, second]) = fixture();
    start_acquire(&handle, &first);
    start_acquire(&handle, &second).mark_finished();
    assert!(release_starts_cleanup(&handle, &second));
}

#[tokio::test]
async fn an_unread_reply_does_not_hide_a_later_acquire_in_flight() {
    let (handle, [first, second]) = fixture();
    start_acquire(&handle, &second).mark_finished();
    // The router submits this to `first`, whose task does not get to run.
    assert!(handle.vote_again(Duration::ZERO).now_or_never().is_none());
    assert!(!first.is_closed());
    assert!(release_starts_cleanup(&handle, &second));
}
