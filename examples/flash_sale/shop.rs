//! The service: one handler, without the attribute and with it.

use axum::Router;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use distlock::distributed_lock;
use serde::Deserialize;

use crate::ledger::Ledger;

pub const STOCK: usize = 100;

pub const HEALTH_ROUTE: &str = "/health";
pub const UNLOCKED_ROUTE: &str = "/unlocked/claim";
pub const LOCKED_ROUTE: &str = "/locked/claim";

pub const GRANTED: StatusCode = StatusCode::CREATED;
pub const ALREADY_CLAIMED: StatusCode = StatusCode::FORBIDDEN;
pub const SOLD_OUT: StatusCode = StatusCode::GONE;

#[derive(Deserialize)]
struct Claim {
    coupon_id: u64,
    user_id: u64,
}

pub fn router(ledger: Ledger) -> Router {
    Router::new()
        .route(HEALTH_ROUTE, get(StatusCode::NO_CONTENT))
        .route(UNLOCKED_ROUTE, post(claim_unlocked))
        .route(LOCKED_ROUTE, post(claim_locked))
        .with_state(ledger)
}

async fn claim_unlocked(
    State(ledger): State<Ledger>,
    Query(claim): Query<Claim>,
) -> Result<StatusCode, distlock::Error> {
    Ok(to_status(give_out(&ledger, &claim).await))
}

#[distributed_lock(key = "coupon:<claim.coupon_id>", ttl = "30s", wait = "30s")]
async fn claim_locked(
    State(ledger): State<Ledger>,
    Query(claim): Query<Claim>,
) -> Result<StatusCode, distlock::Error> {
    Ok(to_status(give_out(&ledger, &claim).await))
}

/// Checks the records and then writes one. That is correct only if nobody else writes in between.
async fn give_out(ledger: &Ledger, claim: &Claim) -> anyhow::Result<StatusCode> {
    let owners = ledger.owners(claim.coupon_id).await?;
    if owners.contains(&claim.user_id) {
        return Ok(ALREADY_CLAIMED);
    }
    if owners.len() >= STOCK {
        return Ok(SOLD_OUT);
    }
    ledger.record(claim.coupon_id, claim.user_id).await?;
    Ok(GRANTED)
}

fn to_status(outcome: anyhow::Result<StatusCode>) -> StatusCode {
    outcome.unwrap_or_else(|error| {
        eprintln!("cannot use the records: {error:#}");
        StatusCode::INTERNAL_SERVER_ERROR
    })
}
