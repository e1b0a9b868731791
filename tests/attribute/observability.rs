//! The span around the wait, the warnings and the metrics.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use distlock::{Error, Locker, distributed_lock};
use tracing_subscriber::fmt::format::FmtSpan;

#[distributed_lock(key = "coupon:<id>", wait = "0s", max_hold = "1s", locker = locker)]
async fn claim(locker: &Locker, id: u32, body: impl Future<Output = ()>) -> Result<(), Error> {
    body.await;
    Ok(())
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    /// Installs the global subscriber.
    fn install(span_events: FmtSpan) -> Self {
        let log = Self::default();
        let sink = log.clone();
        let subscriber = tracing_subscriber::fmt().with_span_events(span_events);
        subscriber.with_writer(move || sink.clone()).init();
        log
    }

    /// What has been logged since the last call.
    fn take(&self) -> String {
        String::from_utf8(std::mem::take(&mut self.0.lock().unwrap())).unwrap()
    }
}

#[tokio::test]
async fn the_span_covers_the_wait_and_not_the_body() {
    // This runs in a child process, since `tracing` caches for all threads which spans are enabled.
    if !distlock_test_support::is_child() {
        return distlock_test_support::TestProcess::rerun_this_test(&[]);
    }
    tokio::time::pause();
    let log = Log::install(FmtSpan::CLOSE);
    let locker = Locker::connect("memory://").await.unwrap();
    claim(&locker, 7, async { tracing::info!("the body") })
        .await
        .unwrap();
    let _held = locker.lock("coupon:8").await.unwrap();
    claim(&locker, 8, async {}).await.unwrap_err();

    let log = log.take();
    let lines = Vec::from_iter(log.lines());
    let span = |id, outcome| {
        format!(r#"distlock.wait{{key="coupon:{id}" template="coupon:<id>" outcome="{outcome}"}}"#)
    };
    assert!(lines[0].contains(&span(7, "acquired")), "{log}");
    assert!(
        lines[1].contains("the body") && !lines[1].contains("distlock.wait"),
        "{log}"
    );
    assert!(lines[3].contains(&span(8, "busy")), "{log}");
}

#[tokio::test]
async fn a_detached_body_runs_in_its_callers_span() {
    if !distlock_test_support::is_child() {
        return distlock_test_support::TestProcess::rerun_this_test(&[]);
    }
    #[distributed_lock(key = "k", detach, locker = locker)]
    async fn call(locker: Locker) -> Result<(), Error> {
        tracing::info!("the body");
        Ok(())
    }
    let log = Log::install(FmtSpan::NONE);
    let call = call(Locker::connect("memory://").await.unwrap());
    let call = tracing::Instrument::instrument(call, tracing::info_span!("request", id = 7));
    call.await.unwrap();
    let log = log.take();
    assert!(
        log.contains("request{id=7}") && log.contains("the body"),
        "{log}"
    );
}

#[tokio::test]
async fn or_else_warns_of_each_error_but_busy_once_a_minute() {
    if !distlock_test_support::is_child() {
        return distlock_test_support::TestProcess::rerun_this_test(&[(
            "DISTLOCK_URL",
            "redsi://",
        )]);
    }
    #[distributed_lock(key = "job:<id>", wait = "0s", locker = locker, or_else = |_| ())]
    async fn job(locker: &Locker, id: u8) {}

    #[distributed_lock(key = "blocking", or_else = |_| ())]
    fn with_wrong_url() {}

    tokio::time::pause();
    let log = Log::install(FmtSpan::NONE);
    let locker = Locker::connect("memory://").await.unwrap();
    let _held = locker.lock("job:0").await.unwrap();
    job(&locker, 0).await;
    assert_eq!(log.take(), "");

    locker.shutdown().await;
    for suppressed in [0, 99] {
        for id in 0..100 {
            job(&locker, id).await;
        }
        let log = log.take();
        assert_eq!(log.lines().count(), 1, "{log}");
        for text in [
            "WARN",
            "job:<id>",
            "shut down",
            &format!("suppressed={suppressed}"),
        ] {
            assert!(log.contains(text), "{log}");
        }
        tokio::time::advance(Duration::from_secs(60)).await;
    }
    job(&locker, 0).await;
    with_wrong_url();
    assert!(log.take().contains("unknown URL scheme"));
}

#[tokio::test]
async fn a_long_wait_without_limit_warns_once_with_the_key_and_the_holder() {
    if !distlock_test_support::is_child() {
        return distlock_test_support::TestProcess::rerun_this_test(&[]);
    }
    tokio::time::pause();
    let log = Log::install(FmtSpan::NONE);
    let locker = Locker::connect("memory://").await.unwrap();
    let held = locker.lock_all(["leader", "limited"]).await.unwrap();
    let wait = |key, wait| tokio::spawn(locker.lock(key).wait(wait).run(|_| async {}));
    let mut waiters = Vec::from_iter((0..100).map(|_| wait("leader", Duration::MAX)));
    waiters.push(wait("limited", Duration::from_secs(7200)));

    tokio::time::sleep(Duration::from_secs(29)).await;
    assert_eq!(log.take(), "");
    tokio::time::sleep(Duration::from_secs(3600)).await;
    let log = log.take();
    assert_eq!(log.lines().count(), 1, "{log}");
    for text in [
        "WARN",
        r#"key="leader""#,
        &format!("(pid {})", std::process::id()),
    ] {
        assert!(log.contains(text), "{log}");
    }
    drop(held);
    for waiter in waiters {
        waiter.await.unwrap().unwrap();
    }
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn metrics_show_the_waiters_and_the_bodies_that_were_cut_short() {
    if !distlock_test_support::is_child() {
        return distlock_test_support::TestProcess::rerun_this_test(&[]);
    }
    #[distributed_lock(key = "sku:<sku>", each(sku in skus.clone()), detach, locker = locker)]
    async fn buy(locker: Locker, skus: Vec<u8>) -> Result<(), Error> {
        tokio::time::sleep(Duration::from_secs(2)).await;
        Ok(())
    }
    tokio::time::pause();
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new();
    let metrics = metrics.install_recorder().unwrap();
    let locker = Locker::connect("memory://").await.unwrap();
    let moment = Duration::from_millis(100);

    // Only the first of these bodies is cut short by its caller.
    let cut_short = claim(&locker, 1, std::future::pending());
    assert!(tokio::time::timeout(moment, cut_short).await.is_err());
    claim(&locker, 2, tokio::time::sleep(moment)).await.unwrap();
    claim(&locker, 3, std::future::pending()).await.unwrap_err();
    let panics = locker.lock("a").name("panics").run(|_| async {
        tokio::task::yield_now().await;
        panic!("the body");
    });
    assert!(tokio::spawn(panics).await.is_err());
    assert!(
        tokio::time::timeout(moment, buy(locker.clone(), vec![1, 2]))
            .await
            .is_err()
    );
    buy(locker.clone(), Vec::new()).await.unwrap();

    let kept = locker
        .lock("k")
        .name("kept")
        .run(|lease| async move { lease.keep() });
    let _kept = kept.await.unwrap();
    let queued = || tokio::spawn(locker.lock("k").name("queued").into_future());
    let waiters = [queued(), queued(), queued()];
    tokio::time::sleep(moment).await;
    waiters[0].abort();
    tokio::time::sleep(moment).await;

    let page = metrics.render();
    for line in [
        r#"distlock_waiting{template="queued"} 2"#,
        r#"distlock_waiting{template="coupon:<id>"} 0"#,
        r#"distlock_held{template="kept"} 1"#,
        r#"distlock_held{template="sku:<sku>"} 0"#,
        r#"distlock_calls_total{template="sku:<sku>",outcome="acquired"} 1"#,
        r#"distlock_calls_total{template="sku:<sku>",outcome="no_key"} 1"#,
    ] {
        assert!(page.lines().any(|it| it == line), "no {line} in {page}");
    }
    let cut_short = page
        .lines()
        .filter(|it| it.starts_with("distlock_cancelled_bodies_total"));
    let expected = r#"distlock_cancelled_bodies_total{template="coupon:<id>"} 1"#;
    assert_eq!(Vec::from_iter(cut_short), [expected]);
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn metrics_count_by_template_whatever_the_keys() {
    // This runs in a child process, since the recorder is global.
    if !distlock_test_support::is_child() {
        return distlock_test_support::TestProcess::rerun_this_test(&[]);
    }
    tokio::time::pause();
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new();
    let metrics = metrics.install_recorder().unwrap();
    let locker = Locker::connect("memory://").await.unwrap();
    for id in 0..50 {
        claim(&locker, id, async {}).await.unwrap();
    }
    claim(&locker, 7, std::future::pending()).await.unwrap_err();
    let _held = locker.lock("coupon:7").await.unwrap();
    claim(&locker, 7, async {}).await.unwrap_err();
    let waiting = locker.lock("coupon:7").into_future();
    tokio::time::timeout(std::time::Duration::from_secs(1), waiting)
        .await
        .unwrap_err();

    let page = metrics.render();
    for line in [
        r#"distlock_calls_total{template="coupon:<id>",outcome="acquired"} 51"#,
        r#"distlock_calls_total{template="coupon:<id>",outcome="busy"} 1"#,
        r#"distlock_calls_total{template="(none)",outcome="cancelled"} 1"#,
        r#"distlock_lost_total{template="coupon:<id>"} 1"#,
        r#"distlock_wait_seconds_count{template="coupon:<id>"} 52"#,
        r#"distlock_hold_seconds_count{template="coupon:<id>"} 51"#,
        r#"distlock_held{template="coupon:<id>"} 0"#,
        r#"distlock_held{template="(none)"} 1"#,
    ] {
        assert!(page.lines().any(|it| it == line), "no {line} in {page}");
    }
    assert!(!page.contains("coupon:7"), "{page}");
}
