//! Many readers or permit holders of one key on ZooKeeper, which join without reading the queue.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use distlock::{Error, ErrorKind, Guard, Locker};
use distlock_test_support::{
    Proxy, RequestFault, Space, Store, assert_busy, assert_fails, assert_free, eventually,
    queue_up, soon, waiters_reach,
};
use futures_util::future::{join_all, try_join_all};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use zookeeper_client::{Acls, Client, CreateMode};

use crate::fixture::*;

/// Enough holders for a `Locker` to use the key's counter.
const MANY: usize = 40;

/// The name of the lock node of [`KEY`].
const DIGEST: &str = "535509512f982cfe94947493fd081ccd9d6c7fd503abc49d568aefb581a86ebc";

/// Tries once for a permit, or for a shared lock if `permits` is `None`.
async fn try_join(locker: &Locker, permits: Option<usize>) -> Result<Guard, Error> {
    let request = locker.lock(KEY).wait(Duration::ZERO);
    match permits {
        Some(permits) => request.permits(permits).await,
        None => request.shared().await,
    }
}

async fn join_in_turn(lockers: &[Locker], count: usize, permits: Option<usize>) -> Vec<Guard> {
    let mut guards = Vec::new();
    for locker in lockers.iter().cycle().take(count) {
        guards.push(try_join(locker, permits).await.unwrap());
    }
    guards
}

async fn release_all(guards: Vec<Guard>) {
    let releases = guards.into_iter().map(Guard::release);
    try_join_all(releases).await.unwrap();
}

async fn operator(space: &Space) -> Client {
    Client::connect(&space.address().to_string()).await.unwrap()
}

fn lock_node(space: &Space) -> String {
    format!("/tests/{}/{DIGEST}", space.name)
}

/// Creates the counter as a persistent node. The test server would remove a container twice a second,
/// so what the test sees would depend on its speed.
async fn keep_counter(space: &Space, mode: &str) {
    let options = CreateMode::Persistent.with_acls(Acls::anyone_all());
    let path = format!("{}.{mode}", lock_node(space));
    operator(space).await.mkdir(&path, &options).await.unwrap();
}

/// Starts a proxy that counts the bytes of the server's replies.
async fn count_replies(server: SocketAddr) -> (SocketAddr, Arc<AtomicUsize>) {
    async fn forward(
        mut client: TcpStream,
        server: SocketAddr,
        bytes: Arc<AtomicUsize>,
    ) -> std::io::Result<()> {
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
            (client.split(), server.split());
        let replies = async {
            let mut buffer = Vec::with_capacity(64 * 1024);
            while from_server.read_buf(&mut buffer).await? > 0 {
                bytes.fetch_add(buffer.len(), SeqCst);
                to_client.write_all(&buffer).await?;
                buffer.clear();
            }
            Ok(())
        };
        tokio::try_join!(tokio::io::copy(&mut from_client, &mut to_server), replies).map(drop)
    }

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, bytes) = (
        listener.local_addr().unwrap(),
        Arc::<AtomicUsize>::default(),
    );
    let counted = bytes.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(forward(client, server, counted.clone()));
        }
    });
    (address, bytes)
}

/// A child's name has over 50 bytes, so the queue soon has far more than the bound for one holder.
async fn assert_a_holder_reads_little(mode: &str, permits: Option<usize>) {
    const BYTES_FOR_EACH: usize = 1500;
    let space = Store::ZooKeeper.shared();
    keep_counter(&space, mode).await;
    let (address, bytes) = count_replies(space.address()).await;
    let url = space.url_via(address);
    let lockers = [connect(&url).await, connect(&url).await];

    let at_once = (0..512).map(|_| try_join(&lockers[0], permits));
    let _first = try_join_all(at_once).await.unwrap();
    let read = bytes.swap(0, SeqCst);
    assert!(read < 512 * BYTES_FOR_EACH, "{read} bytes at once");

    let _rest = join_in_turn(&lockers, 200, permits).await;
    let read = bytes.load(SeqCst);
    assert!(read < 200 * BYTES_FOR_EACH, "{read} bytes in turn");
    let status = lockers[0].status(KEY).await.unwrap().unwrap();
    assert_eq!(status.holders.len(), 712);
}

#[tokio::test]
async fn a_reader_reads_little_however_many_hold_the_key() {
    assert_a_holder_reads_little("s", None).await;
}

#[tokio::test]
async fn a_permit_holder_reads_little_however_many_hold_the_key() {
    assert_a_holder_reads_little("p1000", Some(1000)).await;
}

#[tokio::test]
async fn no_reader_passes_a_writer_that_waits_or_holds() {
    let space = Store::ZooKeeper.shared();
    keep_counter(&space, "s").await;
    let lockers = [connect(&space.url()).await, connect(&space.url()).await];
    let assert_readers_are_refused = async || {
        let tries = lockers.iter().cycle().take(2 * MANY);
        for result in join_all(tries.map(|locker| try_join(locker, None))).await {
            assert_fails(result, ErrorKind::Busy);
        }
    };
    let readers = join_in_turn(&lockers, 2 * MANY, None).await;
    let writer = queue_up(&connect(&space.url()).await, KEY);
    waiters_reach(&lockers[0], KEY, 1).await;
    assert_readers_are_refused().await;
    assert!(!writer.is_finished());

    // These guards keep what their `Locker`s know about the key.
    lockers[0].force_release(KEY).await.unwrap();
    let writer = soon("the writer acquires", writer).await.unwrap();
    assert_readers_are_refused().await;
    writer.release().await.unwrap();
    join_in_turn(&lockers, 2, None).await;
    drop(readers);
}

#[tokio::test]
async fn no_more_permits_are_granted_than_there_are() {
    const PERMITS: Option<usize> = Some(2 * MANY);
    let space = Store::ZooKeeper.shared();
    let lockers = [connect(&space.url()).await, connect(&space.url()).await];
    let tries = lockers.iter().cycle().take(4 * MANY);
    let results = join_all(tries.map(|locker| try_join(locker, PERMITS))).await;
    let mut holders = Vec::from_iter(results.into_iter().flatten());
    assert_eq!(holders.len(), 2 * MANY);

    holders.pop().unwrap().release().await.unwrap();
    assert_fails(try_join(&lockers[0], None).await, ErrorKind::Busy);
    assert_fails(try_join(&lockers[0], Some(1000)).await, ErrorKind::Busy);
    holders.push(try_join(&lockers[0], PERMITS).await.unwrap());
    assert_fails(try_join(&lockers[0], PERMITS).await, ErrorKind::Busy);
}

/// Each refused writer raises the sequence number, so the readers' tries go through every difference from
/// the counter's version, including the one that the readers had in the first lock node.
#[tokio::test]
async fn what_was_known_of_a_removed_lock_node_admits_no_reader() {
    let space = Store::ZooKeeper.shared();
    keep_counter(&space, "s").await;
    let (lockers, peer) = ([connect(&space.url()).await], connect(&space.url()).await);
    let _readers = join_in_turn(&lockers, MANY, None).await;
    peer.force_release(KEY).await.unwrap();
    eventually("only the counter is left", async || {
        space.locks().len() == 1
    })
    .await;

    let _writer = connect(&space.url()).await.lock(KEY).await.unwrap();
    for _ in 0..2 * MANY {
        assert_fails(try_join(&lockers[0], None).await, ErrorKind::Busy);
        assert_busy(&peer, KEY).await;
    }
}

/// Release 0.1.0 creates its children in this way, and writes to no counter.
#[tokio::test]
async fn the_children_of_the_first_release_share_with_readers_and_exclude_them() {
    let space = Store::ZooKeeper.shared();
    let (lockers, earlier) = ([connect(&space.url()).await], operator(&space).await);
    let create_child = async |mode: &str| {
        let options = CreateMode::EphemeralSequential.with_acls(Acls::anyone_all());
        let path = format!("{}/{mode}_old.0_1_host_", lock_node(&space));
        earlier.create(&path, &[], &options).await.unwrap();
    };
    let _first = join_in_turn(&lockers, MANY, None).await;
    create_child("s").await;
    let _more = join_in_turn(&lockers, 2, None).await;
    create_child("x").await;
    assert_fails(try_join(&lockers[0], None).await, ErrorKind::Busy);
}

#[tokio::test]
async fn a_counted_child_whose_reply_was_lost_is_found_again_and_nothing_is_left() {
    let space = Store::ZooKeeper.shared();
    let proxy = Proxy::start(space.address());
    let lockers = [connect(&space.url_via(proxy.address())).await];
    let mut readers = join_in_turn(&lockers, MANY, None).await;
    proxy.fault_on_request(&format!("{DIGEST}.s"), RequestFault::LoseReply);
    readers.push(lockers[0].lock(KEY).shared().await.unwrap());
    proxy.wait_for_fault().await;

    let listed = lockers[0].list("").await.unwrap();
    assert_eq!((listed.len(), listed[0].holders.len()), (1, MANY + 1));
    release_all(readers).await;
    assert_free(&lockers[0], KEY).await;
    wait_for_empty_store(&space).await;
}

#[tokio::test]
async fn readers_do_without_a_counter_that_does_not_admit_them() {
    let space = Store::ZooKeeper.shared();
    keep_counter(&space, "s").await;
    let (path, read_only) = (format!("{}.s", lock_node(&space)), Acls::anyone_read());
    let operator = operator(&space).await;
    operator.set_acl(&path, &read_only, None).await.unwrap();
    let lockers = [connect(&space.url()).await];
    let _readers = join_in_turn(&lockers, MANY, None).await;
    let status = lockers[0].status(KEY).await.unwrap().unwrap();
    assert_eq!(status.holders.len(), MANY);
}
