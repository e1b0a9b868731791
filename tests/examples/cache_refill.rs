//! The cache refill, with 150 concurrent requests to two instances.

use distlock::Locker;
use distlock_test_support::{RedisServer, connect, eventually};
use futures_util::future::join_all;
use reqwest::StatusCode;

use crate::fixture::{HEAVY_LOAD, Service, example};

/// The key of both the lock and the cached value.
const KEY: &str = "report:7";
const PATH: &str = "/report/7";

struct Instances([Service; 2]);

impl Instances {
    async fn start(redis: &RedisServer) -> Self {
        let mut command = example("cache_refill");
        command.env("REDIS_URL", redis.url());
        let first = Service::start(&mut command).await;
        Self([first, Service::start(&mut command).await])
    }

    async fn assert_150_requests_get(&self, report: &str) {
        let requests = self.0.iter().cycle().take(150).map(|it| it.get(PATH));
        for response in join_all(requests).await {
            assert_eq!(response.status(), StatusCode::OK);
            assert_eq!(response.text().await.unwrap(), report);
        }
    }

    /// Ends the instances, and counts the computations whose line has not been read yet.
    async fn computations(self) -> usize {
        let printed = join_all(self.0.map(|service| service.program.kill())).await;
        let lines = printed.iter().flatten();
        lines.filter(|line| line.starts_with("computing")).count()
    }
}

/// Waits until both instances have missed the cache. Each has one waiter in the store's queue.
async fn both_instances_wait(locker: &Locker) {
    eventually("both instances wait for the lock", async || {
        let status = locker.status(KEY).await.unwrap();
        status.is_some_and(|status| status.waiters >= 2)
    })
    .await;
}

#[tokio::test]
async fn one_of_150_requests_computes_a_missing_value_and_all_get_it() {
    let _load = HEAVY_LOAD.lock().await;
    let redis = RedisServer::start();
    let instances = Instances::start(&redis).await;

    instances.assert_150_requests_get("report 7\n").await;

    assert_eq!(instances.computations().await, 1);
}

#[tokio::test]
async fn requests_that_missed_read_the_new_value_without_getting_the_lock() {
    let _load = HEAVY_LOAD.lock().await;
    let redis = RedisServer::start();
    let instances = Instances::start(&redis).await;
    let locker = connect(&redis.url()).await;
    let refill = locker.lock(KEY).await.unwrap();

    tokio::join!(instances.assert_150_requests_get("theirs"), async {
        both_instances_wait(&locker).await;
        redis.run(&["SET", KEY, "theirs"]);
    });

    assert!(refill.is_held());
    assert_eq!(instances.computations().await, 0);
}

#[tokio::test]
async fn one_waiting_request_takes_over_from_a_refill_that_stored_nothing() {
    let _load = HEAVY_LOAD.lock().await;
    let redis = RedisServer::start();
    let instances = Instances::start(&redis).await;
    let locker = connect(&redis.url()).await;
    let refill = locker.lock(KEY).await.unwrap();

    tokio::join!(instances.assert_150_requests_get("report 7\n"), async {
        both_instances_wait(&locker).await;
        refill.release().await.unwrap();
    });

    assert_eq!(instances.computations().await, 1);
}

#[tokio::test]
async fn a_refill_goes_on_when_its_client_disconnects() {
    let redis = RedisServer::start();
    let mut service = Service::start(example("cache_refill").env("REDIS_URL", redis.url())).await;
    let client = service.send(PATH).await;
    service.program.read_after("computing").await;
    drop(client);

    eventually("the value is stored", async || redis.exists(KEY)).await;
}
