//! ZooKeeper ends a session in one transaction that lists all its ephemeral nodes. A server that
//! has logged one above `jute.maxbuffer` cannot read its log again (ZOOKEEPER-4306).
//!
//! These tests are in a binary of their own because a process has only one background thread. They
//! keep it so busy that it would serve other tests too late.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{
    KEY, LONG, Space, Store, TestProcess, assert_fails, assert_free, connect, eventually,
    eventually_slow, is_child, relay,
};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use zookeeper_client::Client;

fn key(number: usize, length: usize) -> String {
    format!("{number:0length$}")
}

/// Starts a process that acquires, or waits for, `count` keys of `length` bytes.
fn start_child(url: &str, count: usize, length: usize, ttl: Duration) -> TestProcess {
    let numbers = format!("{count} {length} {}", ttl.as_secs());
    let env = [("CHILD_URL", url), ("CHILD_NUMBERS", &numbers)];
    TestProcess::start("child_main", &env)
}

#[tokio::test]
#[ignore = "not a test: the entry point of the process that is killed"]
async fn child_main() {
    if !is_child() {
        return;
    }
    let locker = connect(&std::env::var("CHILD_URL").unwrap()).await;
    let numbers = std::env::var("CHILD_NUMBERS").unwrap();
    let numbers = Vec::from_iter(numbers.split(' ').map(|it| it.parse::<usize>().unwrap()));
    let ttl = Duration::from_secs(numbers[2] as u64);
    let acquire = |number| locker.lock(key(number, numbers[1])).ttl(ttl).wait_forever();
    let acquiring = stream::iter(0..numbers[0]).map(|number| acquire(number).into_future());
    let _held: Vec<_> = acquiring.buffer_unordered(512).try_collect().await.unwrap();
    println!("holding");
    std::future::pending::<()>().await;
}

async fn inspector(space: &Space) -> Client {
    let connector = Client::connector().with_session_timeout(LONG);
    let host = space.address().to_string();
    connector.connect(&host).await.unwrap()
}

/// The session of each holder and waiter under `root`.
async fn owners(client: &Client, root: &str) -> Vec<i64> {
    let mut owners = Vec::new();
    for lock in client.list_children(root).await.unwrap() {
        let lock = format!("{root}/{lock}");
        for child in client.list_children(&lock).await.unwrap_or_default() {
            let stat = client.check_stat(&format!("{lock}/{child}")).await.unwrap();
            owners.extend(stat.map(|it| it.ephemeral_owner));
        }
    }
    owners
}

async fn assert_goes_on_and_restarts(space: &Space, key: &str) {
    assert_free(&connect(&space.url()).await, key).await;
    space.restart();
    assert_free(&connect(&space.url()).await, key).await;
}

/// The sessions would take a minute to expire. To save that time, the relay closes them when the
/// process dies, which makes the server log the same transaction.
#[tokio::test]
async fn the_server_survives_the_kill_of_a_process_with_20000_locks() {
    const CLOSE_SESSION: [i32; 3] = [8, i32::MAX, -11];
    let space = Store::ZooKeeper.alone();
    let is_killed = Arc::new(AtomicBool::new(false));
    let address = relay::start(space.address(), {
        let is_killed = is_killed.clone();
        move |client, mut server| {
            while let Ok((header, body)) = relay::packet(client, u32::from_be_bytes) {
                server.write_all(&[&header[..], &body].concat())?;
            }
            if is_killed.load(SeqCst) {
                server.write_all(&CLOSE_SESSION.map(i32::to_be_bytes).concat())?;
                io::copy(&mut server, &mut io::sink())?;
            }
            Ok(())
        }
    });
    let mut child = start_child(&space.url_via(address), 20_000, 5, LONG);
    eventually_slow("it holds them all", async || {
        assert_eq!(child.process.exit_status(), None);
        child.has_said("holding")
    })
    .await;
    assert_eq!(space.locks().len(), 20_000);

    is_killed.store(true, SeqCst);
    child.process.kill();
    // The empty containers stay longer, since the server removes only 10,000 in a minute.
    let (client, root) = (inspector(&space).await, format!("/tests/{}", space.name));
    eventually_slow("only containers are left", async || {
        let descendants = client.count_descendants_number(&root);
        let (descendants, stat) = tokio::join!(descendants, client.check_stat(&root));
        descendants.unwrap() == stat.unwrap().unwrap().num_children as usize
    })
    .await;
    assert_goes_on_and_restarts(&space, &key(0, 5)).await;
}

#[tokio::test]
async fn the_server_survives_the_expiry_of_waiters_with_long_keys_under_a_long_root() {
    // Together their paths are above 2 MiB, which is the most that the server reads from its log.
    const COUNT: usize = 150;
    let space = Store::ZooKeeper.alone();
    let root = format!("/{}", "券".repeat(5000));
    let url = format!("zookeeper://{}{root}", space.address());
    let locker = connect(&url).await;
    let acquire = |number| locker.lock(key(number, 4096)).wait_forever().into_future();
    let held = try_join_all((0..COUNT).map(acquire)).await.unwrap();
    let mut child = start_child(&url, COUNT, 4096, Duration::from_secs(5));
    let client = inspector(&space).await;
    let nodes = async || client.count_descendants_number(&root).await.unwrap();
    eventually_slow("it waits for them all", async || nodes().await == 3 * COUNT).await;

    child.process.kill();
    eventually_slow("its sessions expire", async || nodes().await == 2 * COUNT).await;
    assert!(held.iter().all(|guard| guard.is_held()));
    assert_goes_on_and_restarts(&space, KEY).await;
}

#[tokio::test]
async fn a_released_lock_makes_room_in_its_session_and_a_spare_session_closes() {
    let space = Store::ZooKeeper.shared();
    let root = format!("/{}{}", space.name, "券".repeat(10_000));
    let open = Arc::new(());
    let address = relay::start(space.address(), {
        let open = Arc::downgrade(&open);
        move |mut client, mut server| {
            let _connection = open.upgrade();
            io::copy(&mut client, &mut server).map(drop)
        }
    });
    let connections = || Arc::strong_count(&open) - 1;
    let locker = connect(&format!("zookeeper://{address}{root}")).await;
    assert_free(&locker, KEY).await;
    let at_rest = connections();
    for _ in 0..30 {
        assert_free(&locker, KEY).await;
    }
    assert_eq!(connections(), at_rest);

    let keys = (0..30).map(|number| key(number, 2));
    let held = locker.lock_all(keys).await.unwrap();
    let sessions = owners(&inspector(&space).await, &root).await;
    assert_eq!(HashSet::<_>::from_iter(sessions).len(), 2);
    held.release().await.unwrap();
    eventually("the second closes", async || connections() == at_rest).await;
}

/// The relay closes new connections, as a server at `maxClientCnxns` does.
#[tokio::test]
async fn a_refused_session_is_named_in_the_error_and_held_locks_are_kept() {
    let space = Store::ZooKeeper.shared();
    let is_full = Arc::new(AtomicBool::new(false));
    let address = relay::start(space.address(), {
        let is_full = is_full.clone();
        move |mut client, mut server| match is_full.load(SeqCst) {
            true => Ok(()),
            false => io::copy(&mut client, &mut server).map(drop),
        }
    });
    let root = format!("/{}{}", space.name, "券".repeat(10_000));
    let locker = connect(&format!("zookeeper://{address}{root}")).await;
    let held = locker.lock(KEY).await.unwrap();
    is_full.store(true, SeqCst);

    let more = locker.lock_all((0..30).map(|number| key(number, 2)));
    let error = assert_fails(more.wait(Duration::ZERO).await, ErrorKind::Unavailable);
    assert!(error.to_string().contains("maxClientCnxns"), "{error}");
    held.release().await.unwrap();
}
