//! Leader election, with one process for each candidate.

use distlock_test_support::{RedisServer, connect, waiters_reach};

use crate::fixture::{Program, example};

fn candidate(redis: &RedisServer) -> Program {
    Program::start(example("leader").env("DISTLOCK_URL", redis.url()))
}

async fn next_term(candidate: &mut Program) -> u64 {
    let term = candidate.read_after("leading in term ").await;
    term.parse().unwrap()
}

#[tokio::test]
async fn a_leader_whose_lease_is_taken_away_steps_down_and_leads_again_after_its_successor() {
    let redis = RedisServer::start();
    let operator = connect(&redis.url()).await;
    let mut north = candidate(&redis);
    let first = next_term(&mut north).await;
    let mut south = candidate(&redis);
    south.read_after("campaigning").await;
    waiters_reach(&operator, "leader", 1).await;

    assert!(operator.force_release("leader").await.unwrap().is_some());
    let second = next_term(&mut south).await;
    north.read_after("stepping down").await;

    south.signal("INT");
    assert!(south.exit_status().await.success());
    let third = next_term(&mut north).await;
    assert!(first < second && second < third);
}

#[tokio::test]
async fn a_candidate_waits_for_a_store_that_is_down_and_releases_the_lock_on_ctrl_c() {
    let mut redis = RedisServer::start();
    redis.stop();
    let mut candidate = candidate(&redis);
    candidate.read_after("campaigning").await;
    redis.restart();
    next_term(&mut candidate).await;
    assert!(redis.exists("lock:leader"));

    candidate.signal("INT");
    assert!(candidate.exit_status().await.success());
    assert!(!redis.exists("lock:leader"));
}
