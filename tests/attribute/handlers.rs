//! axum handlers, called through a real server.

use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use axum::routing::get;
use distlock::{Error, Locker, distributed_lock};

use crate::support::locker;

#[derive(serde::Deserialize)]
struct Claim {
    user: String,
}

#[axum::debug_handler]
#[distributed_lock(key = "<shop>:<id>:<user>", locker = locks, wait = "0s")]
async fn checked_first(
    State(locks): State<Locker>,
    Path((shop, id)): Path<(String, u64)>,
    Query(Claim { user }): Query<Claim>,
) -> Result<impl IntoResponse, Error> {
    Ok(format!("{shop}:{id}:{user}"))
}

#[distributed_lock(key = "<shop>:<id>:<claim.user>", locker = locks, wait = "0s", lease = lease)]
#[axum::debug_handler]
async fn checked_last(
    locks: State<Locker>,
    Path((shop, id)): Path<(String, u64)>,
    Query(claim): Query<Claim>,
    _: HeaderMap,
) -> Result<impl IntoResponse, Error> {
    Ok(lease.key().to_owned())
}

#[distributed_lock(key = "a:1:u", locker = locks, wait = "0s", or_else = |_| StatusCode::LOCKED)]
async fn status_only(State(locks): State<Locker>) -> impl IntoResponse {
    StatusCode::NO_CONTENT
}

#[tokio::test]
async fn handlers_lock_on_their_extractors_and_respond_when_busy() {
    let locks = locker().await;
    let app = Router::new()
        .route("/first/{shop}/{id}", get(checked_first))
        .route("/last/{shop}/{id}", get(checked_last))
        .route("/status", get(status_only))
        .with_state(locks.clone());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let call = async |path: &str| {
        client
            .get(format!("http://{address}{path}?user=u"))
            .send()
            .await
            .unwrap()
    };

    for path in ["/first/a/1", "/last/a/1"] {
        assert_eq!(call(path).await.text().await.unwrap(), "a:1:u");
    }
    assert_eq!(call("/status").await.status(), 204);
    let _holder = locks.lock("a:1:u").await.unwrap();
    for (path, status) in [("/first/a/1", 409), ("/last/a/1", 409), ("/status", 423)] {
        assert_eq!(call(path).await.status(), status);
    }
}
