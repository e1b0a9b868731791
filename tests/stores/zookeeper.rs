//! ZooKeeper.

use std::process::Stdio;
use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    Process, Proxy, RequestFault, ReservedPort, Store, assert_busy, assert_fails,
    assert_fails_with, assert_free, assert_freed, builder, eventually, eventually_slow, queue_up,
    soon, waiters_reach, zookeeper_java,
};
use zookeeper_client::{Acls, Client, CreateMode, SessionState};

use crate::fixture::*;

/// Other releases of distlock rely on this name: the SHA-256 of `lock:coupon:7`.
#[tokio::test]
async fn the_node_is_named_by_the_documented_digest() {
    let space = Store::ZooKeeper.shared();
    let _held = connect(&space.url()).await.lock(KEY).await.unwrap();
    assert_eq!(
        space.locks(),
        ["535509512f982cfe94947493fd081ccd9d6c7fd503abc49d568aefb581a86ebc"]
    );
}

#[tokio::test]
async fn a_child_whose_reply_was_lost_is_found_again_and_used_or_deleted() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let direct = connect(&space.url()).await;
    assert_free(&faulty, "opens the session").await;

    // A second child would wait behind the first for as long as the session lives.
    proxy.fault_on_request("/x_", RequestFault::LoseReply);
    let held = faulty.lock(KEY).await.unwrap();
    proxy.wait_for_fault().await;
    assert_busy(&direct, KEY).await;
    held.release().await.unwrap();
    assert_eq!(space.locks(), [""; 0]);

    proxy.fault_on_request("/x_", RequestFault::LoseReply);
    drop(faulty.lock(KEY).wait(Duration::ZERO).await);
    proxy.wait_for_fault().await;
    assert_freed(&direct, KEY).await;
    wait_for_empty_store(&space).await;
}

#[tokio::test]
async fn a_client_that_vanishes_between_the_node_and_its_child_leaves_nothing() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    proxy.fault_on_request("/x_", RequestFault::Truncate);
    let request = faulty
        .lock(KEY)
        .ttl(Duration::from_secs(4))
        .wait(Duration::ZERO);
    assert_fails(request.await, ErrorKind::Unavailable);
    proxy.wait_for_fault().await;
    wait_for_empty_store(&space).await;
}

#[tokio::test]
async fn a_lease_and_its_release_outlast_a_reconnection() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let direct = connect(&space.url()).await;
    let held = faulty.lock(KEY).await.unwrap();
    proxy.cut();
    assert_busy(&direct, KEY).await;
    assert!(held.is_held());
    proxy.refuse();
    drop(held);
    assert_busy(&direct, KEY).await;
    proxy.heal();
    assert_freed(&direct, KEY).await;
}

#[tokio::test]
async fn a_disconnection_ends_the_lease_while_the_session_still_has_the_lock() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let direct = connect(&space.url()).await;
    // The `ttl` is longer than the session timeout that it selects, which is 2 s.
    let held = faulty.lock(KEY).ttl(Duration::from_secs(4)).await.unwrap();
    proxy.refuse();
    let _successor = direct.lock(KEY).await.unwrap();
    assert!(!held.is_held());
    soon("the lease is lost", held.lost()).await;
}

#[tokio::test]
async fn a_release_without_a_reply_until_the_session_expires_is_unavailable() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    // The client gives up this lock's session of 5 s well within the request timeout.
    let held = faulty.lock(KEY).ttl(Duration::from_secs(5)).await.unwrap();
    proxy.refuse();
    assert_fails_with(held.release().await, ErrorKind::Unavailable, "session");
    wait_for_empty_store(&space).await;
}

#[tokio::test]
async fn a_release_that_finds_its_session_ended_during_the_lease_is_lost() {
    let (space, other) = (Store::ZooKeeper.alone(), Store::ZooKeeper.shared());
    let proxy = Proxy::start(space.address());
    let faulty = connect(&space.url_via(proxy.address())).await;
    let held = faulty.lock(KEY).ttl(Duration::from_secs(10)).await.unwrap();
    // The first lease, which is two thirds of the `ttl`, passes. Only renewals keep the lock then.
    tokio::time::sleep(Duration::from_secs(7)).await;
    // The other server does not know the session, and says so once it has run more transactions
    // than the client has seen.
    let on_other = connect(&other.url()).await;
    for _ in 0..20 {
        assert_free(&on_other, KEY).await;
    }
    proxy.point_to(other.address());
    proxy.fault_on_request("/x_", RequestFault::LoseRequest);
    assert_fails(held.release().await, ErrorKind::Lost);
    proxy.wait_for_fault().await;
}

#[tokio::test]
async fn a_login_keeps_other_users_out_and_a_dead_host_is_skipped() {
    let (space, nobody) = (Store::ZooKeeper.shared(), ReservedPort::any());
    let hosts = format!("{},{}", nobody.address(), space.address());
    let url = |login: &str| format!("zookeeper://{login}{hosts}/{}", space.name);
    let _held = connect(&url("app:secret@")).await.lock(KEY).await.unwrap();
    assert_busy(&connect(&url("app:secret@")).await, KEY).await;
    assert_connect_fails(&url("app:secret2@"), ErrorKind::Config, "not authorized").await;
    assert_connect_fails(&url(""), ErrorKind::Config, "not authorized").await;
}

/// The steps are those of docs/backends.md.
#[tokio::test]
async fn holders_with_the_old_and_the_new_password_exclude_each_other() {
    let space = Store::ZooKeeper.shared();
    let (proxy, file) = (
        Proxy::start(space.address()),
        tempfile::NamedTempFile::new().unwrap(),
    );
    let (root, path) = (format!("/{}", space.name), file.path().display());
    let url = format!(
        "zookeeper://app@{}{root}?password_file={path}",
        proxy.address()
    );
    std::fs::write(&file, "first\n").unwrap();
    let old = connect(&url).await;

    let operator = Client::connect(&space.address().to_string()).await.unwrap();
    for login in ["app:first", "app:second"] {
        operator.auth("digest", login.as_bytes()).await.unwrap();
    }
    operator
        .set_acl(&root, &Acls::creator_all(), None)
        .await
        .unwrap();
    let held = old.lock(KEY).await.unwrap();
    std::fs::write(&file, "second\n").unwrap();
    proxy.cut();

    let provider = || async { Ok(distlock::Credentials::new("app", "second")) };
    let new = builder(&url).credentials(provider).connect().await.unwrap();
    assert_busy(&new, KEY).await;
    eventually("it reconnects", async || held.fence().await.is_ok()).await;
    held.release().await.unwrap();
    let _held = new.lock(KEY).await.unwrap();
    assert_busy(&old, KEY).await;
    std::fs::write(&file, "third\n").unwrap();
    assert_connect_fails(&url, ErrorKind::Config, "not authorized").await;
}

#[tokio::test]
async fn a_release_that_the_server_refuses_names_that_cause() {
    let space = Store::ZooKeeper.shared();
    let held = connect(&space.url()).await.lock(KEY).await.unwrap();
    let operator = Client::connect(&space.address().to_string()).await.unwrap();
    let node = format!("/tests/{}/{}", space.name, space.locks()[0]);
    let read_only = Acls::anyone_read();
    operator.set_acl(&node, &read_only, None).await.unwrap();
    assert_fails_with(held.release().await, ErrorKind::Config, "not authorized");
}

#[tokio::test]
async fn nodes_that_others_made_are_left_as_they_are() {
    let space = Store::ZooKeeper.shared();
    let owner = Client::connect(&space.address().to_string()).await.unwrap();
    owner.auth("digest", b"owner:secret").await.unwrap();
    let (root, private) = (format!("/{}", space.name), format!("/{}/a", space.name));
    let open = CreateMode::Persistent.with_acls(Acls::anyone_all());
    let (made, _) = owner.create(&root, b"settings", &open).await.unwrap();
    let closed = CreateMode::Persistent.with_acls(Acls::creator_all());
    owner.create(&private, b"", &closed).await.unwrap();

    let locker = connect(&format!("zookeeper://{}{root}", space.address())).await;
    let held = locker.lock(KEY).await.unwrap();
    held.fence().await.unwrap();
    let (data, now) = owner.get_data(&root).await.unwrap();
    assert_eq!((&*data, now.mzxid), (&b"settings"[..], made.mzxid));
    assert_eq!(locker.list("").await.unwrap().len(), 1);
}

/// In the first release of distlock, a fence is the transaction id of a write to the root node.
#[tokio::test]
async fn fencing_numbers_rise_in_turn_with_those_of_the_first_release() {
    let space = Store::ZooKeeper.shared();
    let locker = connect(&space.url()).await;
    let earlier = Client::connect(&space.address().to_string()).await.unwrap();
    let (root, mut numbers) = (format!("/tests/{}", space.name), Vec::new());
    for _ in 0..5 {
        let written = earlier.set_data(&root, &[], None).await.unwrap();
        numbers.push(written.mzxid.unsigned_abs());
        let held = locker.lock(KEY).await.unwrap();
        numbers.push(held.fence().await.unwrap());
        held.release().await.unwrap();
    }
    assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
}

/// A fence writes to the node that the next waiter watches.
#[tokio::test]
async fn a_fence_lets_no_waiter_in() {
    let space = Store::ZooKeeper.shared();
    let (locker, peer) = (connect(&space.url()).await, connect(&space.url()).await);
    let held = locker.lock(KEY).await.unwrap();
    let waiter = queue_up(&peer, KEY);
    waiters_reach(&locker, KEY, 1).await;
    assert_fences_differ(&held).await;
    assert!(!waiter.is_finished());
    held.release().await.unwrap();
    assert!(soon("the waiter acquires", waiter).await.unwrap().is_held());
}

/// The server is the only running member of an ensemble of two, so it has no quorum and serves only
/// reads.
#[tokio::test]
async fn a_server_in_read_only_mode_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let ports = [(); 5].map(|()| ReservedPort::for_server());
    let [client, a, b, c, d] = ports.each_ref().map(|it| it.address().port());
    let settings = format!(
        "clientPortAddress=127.0.0.1\nclientPort={client}\ndataDir={}\ntickTime=250\n\
         initLimit=5\nsyncLimit=5\nlocalSessionsEnabled=true\nadmin.enableServer=false\n\
         server.1=127.0.0.1:{a}:{b}\nserver.2=127.0.0.1:{c}:{d}\n",
        dir.path().display()
    );
    std::fs::write(dir.path().join("zoo.cfg"), settings).unwrap();
    std::fs::write(dir.path().join("myid"), "1").unwrap();
    let mut java = zookeeper_java();
    java.args(["-Xmx64m", "-Dreadonlymode.enabled=true"]);
    java.arg("org.apache.zookeeper.server.quorum.QuorumPeerMain");
    java.arg(dir.path().join("zoo.cfg"));
    let _server = Process::spawn(java.stdout(Stdio::null()).stderr(Stdio::null()))
        .expect("run java; `scripts/test` installs it");

    let host = ports[0].address().to_string();
    eventually_slow("it serves reads", async || {
        let reader = Client::connector().with_readonly(true).with_fail_eagerly();
        let reader = reader.connect(&host).await;
        reader.is_ok_and(|it| it.state() == SessionState::ConnectedReadOnly)
    })
    .await;
    let url = format!("zookeeper://{host}");
    assert_connect_fails(&url, ErrorKind::Unavailable, "ZooKeeper").await;
}
