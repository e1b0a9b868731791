//! The examples that need one test each.

use distlock_test_support::RedisServer;

use crate::fixture::{example, run};

/// What the example prints on `memory://`, and on Redis.
async fn on_each_store(name: &str) -> [String; 2] {
    let redis = RedisServer::start();
    let (on_memory, on_redis) = (&mut example(name), &mut example(name));
    let runs = tokio::join!(
        run(on_memory),
        run(on_redis.env("DISTLOCK_URL", redis.url()))
    );
    assert!(redis.script_calls() > 0);
    [runs.0, runs.1].map(|(succeeded, printed)| {
        assert!(succeeded, "{printed}");
        printed
    })
}

#[tokio::test]
async fn bank_transfers_keep_the_total() {
    for printed in on_each_store("bank_transfer").await {
        assert!(printed.contains("hold 300 of 300"), "{printed}");
    }
}

#[tokio::test]
async fn the_capped_api_sees_three_calls_at_once() {
    for printed in on_each_store("capped_api").await {
        assert_eq!(printed, "12 calls, at most 3 at once\n");
    }
}

#[tokio::test]
async fn the_nightly_job_runs_once() {
    for printed in on_each_store("nightly_job").await {
        let count = |text| printed.matches(text).count();
        assert_eq!((count("sends"), count("skipped")), (1, 2), "{printed}");
    }
}

#[tokio::test]
async fn a_disconnect_frees_the_lock_during_a_commit_except_with_detach_or_keep() {
    let expected = "plain: the lock is free during the commit, and free after it\n\
                    detached: the lock is held during the commit, and free after it\n\
                    kept: the lock is held during the commit, and free after it\n";
    assert_eq!(on_each_store("disconnect").await, [expected; 2]);
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn prometheus_is_served_the_metrics() {
    let service = crate::fixture::Service::start(&mut example("prometheus")).await;
    let get = async |path| service.get(path).await.text().await;
    assert_eq!(get("/claim/7").await.unwrap(), "claimed 7\n");
    let page = get("/metrics").await.unwrap();
    let line = r#"distlock_hold_seconds_bucket{template="coupon:<id>",le="+Inf"} 1"#;
    assert!(page.contains(line), "{page}");
}
