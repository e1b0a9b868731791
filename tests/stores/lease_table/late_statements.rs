//! Statements that arrive late or twice, and replies that are lost.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use distlock::{ErrorKind, Locker};
use distlock_test_support::{
    LONG, LeaseTable, Proxy, RequestFault, Store, assert_busy, assert_fails, assert_free,
    eventually, queue_up, soon, with_option,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{proxy_for, shared_table, wait_for_no_row};
use crate::fixture::*;

on_stores!([mysql: MySql, postgres: Postgres], [
    an_acquire_whose_reply_is_lost_gives_one_hold,
    a_release_whose_reply_is_lost_succeeds,
    an_acquire_that_arrives_after_its_release_takes_nothing,
    a_late_release_leaves_the_next_holder_alone,
    a_late_force_release_leaves_the_next_holder_alone,
    a_late_compaction_loses_no_later_holder,
    a_statement_that_runs_twice_loses_no_later_holder,
    a_forced_release_of_a_grant_that_was_never_seen_leaves_the_key_free_for_that_caller,
    a_forced_release_is_seen_even_if_the_log_is_compacted_before_each_read,
]);

async fn an_acquire_whose_reply_is_lost_gives_one_hold(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let locker = connect(&url).await;
    proxy.fault_on_request("\nacquire ", RequestFault::LoseReply);
    let held = locker.lock(KEY).permits(2).await.unwrap();
    assert_eq!(table.logs()[0].matches("\nacquire ").count(), 2);
    assert_eq!(locker.status(KEY).await.unwrap().unwrap().holders.len(), 1);
    held.release().await.unwrap();
    assert_free(&locker, KEY).await;
}

async fn a_release_whose_reply_is_lost_succeeds(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let locker = connect(&url).await;
    // A holder that is alone deletes its row, and one of several appends a line.
    for (readers, statement) in [(1, "DELETE FROM"), (2, "\nrelease ")] {
        let mut guards = Vec::new();
        for _ in 0..readers {
            guards.push(locker.lock(KEY).shared().await.unwrap());
        }
        proxy.fault_on_request(statement, RequestFault::LoseReply);
        while let Some(guard) = guards.pop() {
            guard.release().await.unwrap();
        }
        wait_for_no_row(&table).await;
    }
}

async fn wait_for_line(table: &LeaseTable, start: &str) {
    let has_line = |log: &String| log.contains(&format!("\n{start} "));
    eventually(start, async || table.logs().iter().any(has_line)).await;
}

async fn an_acquire_that_arrives_after_its_release_takes_nothing(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let locker = connect(&url).await;
    proxy.fault_on_request("\nacquire ", RequestFault::Stall);
    let call = tokio::time::timeout(Duration::from_secs(1), locker.lock(KEY)).await;
    assert!(call.is_err());
    locker.shutdown().await;

    proxy.heal();
    wait_for_line(&table, "acquire").await;
    assert_free(&connect(&table.url()).await, KEY).await;
}

/// Delivers the statement that the proxy has stalled. Its connection closes once the server has run it.
async fn deliver_stalled(proxy: &Proxy, sender: Locker) {
    sender.shutdown().await;
    drop(sender);
    proxy.heal();
    eventually("it has run", async || proxy.client_ports().is_empty()).await;
}

async fn a_late_release_leaves_the_next_holder_alone(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let (locker, peer) = (
        connect_with_short_timeout(&url).await,
        connect(&table.url()).await,
    );
    let held = locker.lock(KEY).await.unwrap();
    proxy.fault_on_request("DELETE FROM", RequestFault::Stall);
    let _ = held.release().await;
    let successor = peer.lock(KEY).await.unwrap();

    deliver_stalled(&proxy, locker).await;
    successor.fence().await.unwrap();
    successor.release().await.unwrap();
}

async fn a_late_force_release_leaves_the_next_holder_alone(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let (operator, peer) = (
        connect_with_short_timeout(&url).await,
        connect(&table.url()).await,
    );
    let first = peer.lock(KEY).await.unwrap();
    proxy.fault_on_request("\ncancel ", RequestFault::Stall);
    assert_fails(operator.force_release(KEY).await, ErrorKind::Unavailable);
    let _ = first.release().await;
    let successor = peer.lock(KEY).await.unwrap();

    deliver_stalled(&proxy, operator).await;
    successor.fence().await.unwrap();
    successor.release().await.unwrap();
}

async fn a_late_compaction_loses_no_later_holder(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let (locker, peer) = (
        connect_with_short_timeout(&url).await,
        connect(&table.url()).await,
    );
    // The release of a key that is kept for `min_hold` compacts its row.
    let kept = locker.lock(KEY).min_hold(LONG).await.unwrap();
    proxy.fault_on_request("SUBSTR(log", RequestFault::Stall);
    let _ = kept.release().await;
    peer.force_release(KEY).await.unwrap().unwrap();
    let successor = peer.lock(KEY).await.unwrap();

    deliver_stalled(&proxy, locker).await;
    successor.fence().await.unwrap();
    assert!(!peer.status(KEY).await.unwrap().unwrap().is_released);
}

/// The first reader's renewal runs again after a second reader has joined it.
async fn a_statement_that_runs_twice_loses_no_later_holder(store: Store) {
    let table = shared_table(store);
    let (address, sent) = recording_relay(table.address()).await;
    let (_, url) = proxy_for(&table);
    let (_, options) = url.split_once('&').unwrap();
    let locker = connect(&with_option(&table.url_via(address), options)).await;
    let first = locker.lock(KEY).shared().await.unwrap();
    first.fence().await.unwrap();
    let peer = connect(&table.url()).await;
    let second = peer.lock(KEY).shared().await.unwrap();

    let is_renewal = |request: &&String| request.contains("\nrenew ");
    let renewal = sent
        .lock()
        .unwrap()
        .iter()
        .find(is_renewal)
        .unwrap()
        .clone();
    let statement = &renewal[renewal.find("INSERT INTO").unwrap()..];
    table.space.sql(statement.trim_end_matches('\0'));
    first.release().await.unwrap();
    assert_busy(&locker, KEY).await;
    second.release().await.unwrap();
}

/// Forwards connections to `server`, and records each piece that the clients send.
async fn recording_relay(server: SocketAddr) -> (SocketAddr, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let sent = Arc::<Mutex<Vec<String>>>::default();
    let result = (listener.local_addr().unwrap(), sent.clone());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut requests, mut to_client) = client.into_split();
            let (mut replies, mut to_server) =
                TcpStream::connect(server).await.unwrap().into_split();
            tokio::spawn(async move { tokio::io::copy(&mut replies, &mut to_client).await });
            let sent = sent.clone();
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(length @ 1..) = requests.read(&mut buffer).await {
                    let piece = &buffer[..length];
                    sent.lock()
                        .unwrap()
                        .push(String::from_utf8_lossy(piece).into_owned());
                    let _ = to_server.write_all(piece).await;
                }
            });
        }
    });
    result
}

async fn a_forced_release_of_a_grant_that_was_never_seen_leaves_the_key_free_for_that_caller(
    store: Store,
) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let (locker, operator) = (connect(&url).await, connect(&table.url()).await);
    proxy.fault_on_request("\nacquire ", RequestFault::WithholdReplies);
    let call = queue_up(&locker, KEY);
    wait_for_line(&table, "acquire").await;
    operator.force_release(KEY).await.unwrap().unwrap();
    proxy.cut();
    let held = soon("the caller acquires", call).await.unwrap();
    assert_busy(&operator, KEY).await;
    held.release().await.unwrap();
    assert_free(&operator, KEY).await;
}

async fn a_forced_release_is_seen_even_if_the_log_is_compacted_before_each_read(store: Store) {
    let table = shared_table(store);
    let (proxy, url) = proxy_for(&table);
    let (distant, near) = (connect(&url).await, connect(&table.url()).await);
    let held = distant.lock(KEY).await.unwrap();
    near.force_release(KEY).await.unwrap().unwrap();
    proxy.delay(Duration::from_millis(100));
    // Each of these releases compacts the row, which the cancelled token keeps from being deleted.
    let compact = async {
        loop {
            assert_free(&near, KEY).await;
        }
    };
    tokio::select! {
        fence = held.fence() => drop(assert_fails(fence, ErrorKind::Lost)),
        () = compact => {}
    }
}
