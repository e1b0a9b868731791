//! Callers that do not conflict share their round trips, and leave nothing if they are dropped.

use distlock::{Guard, LockRequest, Locker};
use distlock_test_support::{RedisServer, eventually, queue_up, soon, waiters_reach};
use futures_util::future::try_join_all;

use crate::fixture::{Fixture, KEY, connect, wait_for_empty_server};

const CALLERS: usize = 500;

fn readers(locker: &Locker) -> Vec<LockRequest> {
    Vec::from_iter((0..CALLERS).map(|_| locker.lock(KEY).shared()))
}

fn permits(locker: &Locker) -> Vec<LockRequest> {
    Vec::from_iter((0..CALLERS).map(|_| locker.lock(KEY).permits(CALLERS)))
}

fn many_keys(locker: &Locker) -> Vec<LockRequest> {
    vec![locker.lock_all((0..CALLERS).map(|n| format!("item:{n}")))]
}

fn acquire_all(
    requests: Vec<LockRequest>,
) -> impl Future<Output = Result<Vec<Guard>, distlock::Error>> {
    try_join_all(requests.into_iter().map(LockRequest::into_future))
}

#[tokio::test]
async fn hundreds_of_readers_permits_or_keys_take_a_few_requests() {
    let server = RedisServer::start();
    let locker = connect(&server.url()).await;
    for make in [readers, permits, many_keys] {
        let reads = || {
            server
                .info("total_reads_processed")
                .parse::<usize>()
                .unwrap()
        };
        let reads_before = reads();
        let guards = acquire_all(make(&locker)).await.unwrap();
        // The server reads a large write in several pieces.
        let round_trips = reads() - reads_before;
        assert!(round_trips < CALLERS / 10, "{round_trips} round trips");
        drop(guards);
        wait_for_empty_server(&server).await;
    }
}

#[tokio::test]
async fn a_batch_that_is_dropped_before_its_replies_leaves_nothing() {
    for make in [readers, permits, many_keys] {
        let fx = Fixture::start().await;
        // The first grant is alone, and the 32 that follow it are requested together.
        fx.proxy.delay(std::time::Duration::from_millis(100));
        let calls = tokio::spawn(acquire_all(make(&fx.faulty)));
        eventually("a batch is granted", async || {
            let held = fx.direct.list("").await.unwrap();
            held.iter().map(|it| it.holders.len()).sum::<usize>() > 1
        })
        .await;
        calls.abort();
        fx.proxy.heal();
        wait_for_empty_server(&fx.server).await;
    }
}

#[tokio::test]
async fn hundreds_of_readers_that_keep_coming_do_not_starve_a_writer() {
    let fx = Fixture::start().await;
    let read_forever = |request: LockRequest| {
        let locker = fx.faulty.clone();
        tokio::spawn(async move {
            let mut guard = request.await;
            while let Ok(reader) = guard {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
                drop(reader);
                guard = locker.lock(KEY).shared().wait_forever().await;
            }
        })
    };
    let first = fx.direct.lock(KEY).shared().await.unwrap();
    let tasks = Vec::from_iter(readers(&fx.faulty).into_iter().take(200).map(read_forever));
    eventually("the readers hold the key", async || {
        fx.direct.status(KEY).await.unwrap().unwrap().holders.len() > 10
    })
    .await;
    let writer = queue_up(&fx.direct, KEY);
    // The readers' process is then queued behind the writer.
    waiters_reach(&fx.direct, KEY, 2).await;
    first.release().await.unwrap();
    let writer = soon("the writer acquires", writer).await.unwrap();
    assert!(writer.is_held() && !tasks.iter().any(|task| task.is_finished()));
}
