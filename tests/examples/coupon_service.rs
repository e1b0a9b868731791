//! The coupon service: its responses, its start during an outage, and its shutdown.

use distlock_test_support::{Proxy, RedisServer, RequestFault, STORED_KEY, eventually};
use futures_util::future::join_all;
use reqwest::{Response, StatusCode};
use tokio::net::TcpStream;

use crate::fixture::{HEAVY_LOAD, Service, example};

const ADD: &str = "/api/v1/coupon/add?coupon_id=";
const STOCK: &str = "coupon:7:stock";

async fn start(url: &str) -> Service {
    Service::start(example("coupon_service").env("REDIS_URL", url)).await
}

async fn add(service: &Service, coupon_id: &str) -> Response {
    service.get(&format!("{ADD}{coupon_id}")).await
}

#[tokio::test]
async fn two_coupon_services_give_out_exactly_the_stock() {
    let _load = HEAVY_LOAD.lock().await;
    let redis = RedisServer::start();
    redis.run(&["SET", STOCK, "25"]);
    let services = [start(&redis.url()).await, start(&redis.url()).await];

    let responses = join_all(
        services
            .iter()
            .cycle()
            .take(60)
            .map(|service| add(service, "7")),
    )
    .await;

    let count = |status| {
        responses
            .iter()
            .filter(|response| response.status() == status)
            .count()
    };
    assert_eq!((count(StatusCode::OK), count(StatusCode::GONE)), (25, 35));
    assert_eq!(redis.query::<u64>(&["GET", STOCK]), 0);
}

#[tokio::test]
async fn coupon_service_answers_409_while_another_program_holds_the_lock() {
    let redis = RedisServer::start();
    redis.run(&["SET", STOCK, "1"]);
    let service = start(&redis.url()).await;
    redis.run(&["SET", "lock:coupon:7", "theirs", "NX", "PX", "600000"]);

    let response = add(&service, "7").await;

    assert_eq!(response.status(), StatusCode::CONFLICT);
    assert!(response.headers().contains_key("retry-after"));
    assert_eq!(redis.query::<u64>(&["GET", STOCK]), 1);
}

#[tokio::test]
async fn coupon_service_refuses_unknown_and_malformed_coupons() {
    let redis = RedisServer::start();
    let service = start(&redis.url()).await;

    assert_eq!(add(&service, "8").await.status(), StatusCode::NOT_FOUND);
    assert_eq!(
        add(&service, "seven").await.status(),
        StatusCode::BAD_REQUEST
    );
    assert!(!redis.exists("lock:coupon:8"));
}

#[tokio::test]
async fn coupon_service_starts_while_redis_is_down_and_serves_once_it_is_up() {
    let mut redis = RedisServer::start();
    redis.stop();
    let service = start(&redis.url()).await;
    let response = add(&service, "7").await;
    assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);

    redis.restart();
    redis.run(&["SET", STOCK, "1"]);
    eventually("a coupon is claimed", async || {
        add(&service, "7").await.status() == StatusCode::OK
    })
    .await;
    assert_eq!(redis.query::<u64>(&["GET", STOCK]), 0);
}

/// Starts a service with a stock of 5, whose first read of the stock stalls until the proxy heals.
async fn start_with_stalled_read() -> (RedisServer, Proxy, Service) {
    let redis = RedisServer::start();
    redis.run(&["SET", STOCK, "5"]);
    let proxy = Proxy::start(redis.address());
    let service = start(&format!("redis://{}", proxy.address())).await;
    proxy.fault_on_request(STOCK, RequestFault::Stall);
    (redis, proxy, service)
}

async fn assert_exits_with_one_claim_and_no_lock(mut service: Service, redis: &RedisServer) {
    assert!(service.program.exit_status().await.success());
    assert_eq!(redis.query::<u64>(&["GET", STOCK]), 4);
    assert_eq!(redis.keys(), [STOCK]);
}

async fn assert_running_request_finishes_after(signal: &str) {
    let (redis, proxy, service) = start_with_stalled_read().await;
    let stop = async {
        proxy.wait_for_fault().await;
        service.program.signal(signal);
        eventually("the service refuses connections", async || {
            TcpStream::connect(&service.address).await.is_err()
        })
        .await;
        assert!(redis.exists(STORED_KEY));
        proxy.heal();
    };
    let (response, ()) = tokio::join!(add(&service, "7"), stop);

    assert_eq!(response.text().await.unwrap(), "claimed, 4 left\n");
    assert_exits_with_one_claim_and_no_lock(service, &redis).await;
}

#[tokio::test]
async fn coupon_service_finishes_a_running_request_on_sigterm_and_leaves_no_lock() {
    assert_running_request_finishes_after("TERM").await;
}

#[tokio::test]
async fn coupon_service_finishes_a_running_request_on_ctrl_c_and_leaves_no_lock() {
    assert_running_request_finishes_after("INT").await;
}

#[tokio::test]
async fn coupon_service_drains_a_claim_whose_client_has_disconnected() {
    let (redis, proxy, mut service) = start_with_stalled_read().await;
    let client = service.send(&format!("{ADD}7")).await;
    proxy.wait_for_fault().await;
    drop(client);

    service.program.signal("TERM");
    service.program.read_after("draining").await;
    assert!(redis.exists(STORED_KEY));
    proxy.heal();

    assert_exits_with_one_claim_and_no_lock(service, &redis).await;
}
