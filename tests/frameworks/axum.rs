//! `distlock::Error` as an axum response.

use std::future::pending;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::{StatusCode, header::RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use axum::{Router, routing::get};
use distlock::{Error, ErrorKind, Locker, distributed_lock};
use distlock_test_support::{KEY, ReservedPort, assert_fails, connect};
use tokio::net::TcpListener;

/// Checks the status, and that the client is shown none of `secrets`.
async fn assert_response(error: Error, status: StatusCode, secrets: &[&str]) -> Response<()> {
    let (head, body) = error.into_response().into_parts();
    assert_eq!(head.status, status);
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let shown = format!("{:?} {body:?}", head.headers);
    for secret in secrets {
        assert!(!shown.contains(secret), "{shown}");
    }
    Response::from_parts(head, ())
}

#[tokio::test]
async fn busy_is_409_with_retry_after_and_hides_the_key() {
    let locker = connect("memory://").await;
    let _guard = locker.lock(KEY).await.unwrap();
    let error = assert_fails(locker.lock(KEY).wait(Duration::ZERO).await, ErrorKind::Busy);
    let response = assert_response(error, StatusCode::CONFLICT, &["coupon"]).await;
    let seconds = response.headers()[RETRY_AFTER].to_str().unwrap();
    assert!(seconds.parse::<u32>().unwrap() > 0);
}

#[tokio::test]
async fn unavailable_is_503_and_hides_the_address() {
    let port = ReservedPort::any();
    let result = Locker::connect(format!("redis://{}", port.address())).await;
    let error = assert_fails(result, ErrorKind::Unavailable);
    let secrets = ["127.0.0.1", &port.address().port().to_string()];
    assert_response(error, StatusCode::SERVICE_UNAVAILABLE, &secrets).await;
}

#[tokio::test(start_paused = true)]
async fn lost_is_503_and_hides_the_key() {
    let locker = connect("memory://").await;
    let request = locker.lock(KEY).max_hold(Duration::from_millis(300));
    let error = assert_fails(request.run(|_| pending::<()>()).await, ErrorKind::Lost);
    assert_response(error, StatusCode::SERVICE_UNAVAILABLE, &["coupon"]).await;
}

#[tokio::test]
async fn other_errors_are_500_and_hide_their_cause() {
    let invalid = connect("memory://").await.lock(KEY.repeat(1000)).await;
    let config = Locker::connect("memory://?coupon=7").await;
    for error in [
        assert_fails(invalid, ErrorKind::Invalid),
        assert_fails(config, ErrorKind::Config),
    ] {
        let response = assert_response(error, StatusCode::INTERNAL_SERVER_ERROR, &["coupon"]).await;
        assert!(!response.headers().contains_key(RETRY_AFTER));
    }
}

#[tokio::test]
async fn a_locked_handler_answers_409_while_its_key_is_held() {
    #[distributed_lock(key = "coupon:<id>", wait = "0s", locker = locker)]
    async fn claim(State(locker): State<Locker>, Path(id): Path<u32>) -> Result<String, Error> {
        Ok(format!("claimed {id}"))
    }

    let locker = connect("memory://").await;
    let app = Router::new().route("/{id}", get(claim));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/7", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app.with_state(locker.clone())).into_future());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();

    let guard = locker.lock(KEY).await.unwrap();
    let busy = client.get(&url).send().await.unwrap();
    assert_eq!(busy.status(), StatusCode::CONFLICT);

    guard.release().await.unwrap();
    let served = client.get(&url).send().await.unwrap();
    assert_eq!(served.text().await.unwrap(), "claimed 7");
}
