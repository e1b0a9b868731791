//! The span around the wait, and the metrics.

use std::sync::{Arc, Mutex};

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

#[tokio::test]
async fn the_span_covers_the_wait_and_not_the_body() {
    // This runs in a child process, since `tracing` caches for all threads which spans are enabled.
    if !distlock_test_support::is_child() {
        return distlock_test_support::TestProcess::rerun_this_test(&[]);
    }
    tokio::time::pause();
    let log = Log::default();
    let sink = log.clone();
    let subscriber = tracing_subscriber::fmt().with_span_events(FmtSpan::CLOSE);
    subscriber.with_writer(move || sink.clone()).init();

    let locker = Locker::connect("memory://").await.unwrap();
    claim(&locker, 7, async { tracing::info!("the body") })
        .await
        .unwrap();
    let _held = locker.lock("coupon:8").await.unwrap();
    claim(&locker, 8, async {}).await.unwrap_err();

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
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
