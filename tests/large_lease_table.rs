//! Ten thousand locks at once in a lease table.
//!
//! This is a binary of its own because a process has only one background thread. In a debug build these
//! locks keep it so busy that it would renew the short leases of other tests too late.
#![cfg(feature = "stores")]

use std::time::Duration;

use distlock_test_support::{
    LONG, LeaseTable, Proxy, Store, builder, connect, eventually_slow, past, with_option,
};
use futures_util::future::try_join_all;

const LOCKS: usize = 10_000;
const CONNECTIONS: usize = 3;
const TTL: Duration = Duration::from_secs(20);

/// Counts the statements that have written to the table's logs, by their distinct times.
fn count_writes(logs: &[String]) -> usize {
    let headers = logs.iter().flat_map(|log| log.lines());
    let times = headers.filter_map(|line| line.strip_prefix("dl1 ")?.split(' ').next());
    std::collections::HashSet::<_>::from_iter(times).len()
}

async fn assert_holds_ten_thousand_locks(store: Store) {
    let table = LeaseTable::on(store.shared());
    let proxy = Proxy::start(table.address());
    let limit = format!("connections={CONNECTIONS}");
    let url = with_option(&table.url_via(proxy.address()), &limit);
    let locker = builder(&url).ttl(TTL).wait(LONG).connect().await.unwrap();
    let mut guards = Vec::new();
    for part in 0..10 {
        let acquires = (0..LOCKS / 10).map(|n| locker.lock(format!("job:{part}:{n}")));
        guards.extend(
            try_join_all(acquires.map(IntoFuture::into_future))
                .await
                .unwrap(),
        );
    }

    proxy.cut();
    for _ in 0..100 {
        tokio::time::sleep(past(TTL) / 100).await;
        assert!(proxy.client_ports().len() <= CONNECTIONS);
    }
    assert!(guards.iter().all(|guard| guard.is_held()));
    let listed = connect(&table.url()).await.list("").await.unwrap();
    assert_eq!(listed.len(), LOCKS);
    // Each lock has had its acquire and at least three renewals.
    let writes = count_writes(&table.logs());
    assert!(writes < LOCKS / 4, "{writes} statements");

    drop(guards);
    eventually_slow("no row is left", async || table.logs().is_empty()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_process_holds_them_on_few_connections_on_mysql() {
    assert_holds_ten_thousand_locks(Store::MySql).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_process_holds_them_on_few_connections_on_postgres() {
    assert_holds_ten_thousand_locks(Store::Postgres).await;
}
