//! The lock covers the body, and is released however the body ends.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use distlock::{Error, Locker, distributed_lock};
use futures_util::FutureExt;

use crate::support::{is_held, locker};

#[derive(Clone, Copy)]
enum End {
    Normally,
    Early,
    Failing,
    Panicking,
    Never,
}

#[distributed_lock(key = "k", locker = locks, wait = "1s")]
async fn end(locks: &Locker, how: End) -> anyhow::Result<u8> {
    assert!(is_held(locks, "k").await);
    match how {
        End::Normally => {}
        End::Early => return Ok(1),
        End::Failing => Err(std::fmt::Error)?,
        End::Panicking => panic!("on purpose"),
        End::Never => std::future::pending().await,
    }
    Ok(2)
}

#[tokio::test]
async fn the_lock_is_free_once_the_function_has_returned() {
    let locks = locker().await;
    for (how, value) in [
        (End::Normally, Some(2)),
        (End::Early, Some(1)),
        (End::Failing, None),
    ] {
        assert_eq!(end(&locks, how).await.ok(), value);
        assert!(!is_held(&locks, "k").await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_or_a_dropped_future_releases() {
    let locks = locker().await;
    assert!(
        AssertUnwindSafe(end(&locks, End::Panicking))
            .catch_unwind()
            .await
            .is_err()
    );
    assert!(!is_held(&locks, "k").await);
    let timeout = Duration::from_secs(2);
    assert!(
        tokio::time::timeout(timeout, end(&locks, End::Never))
            .await
            .is_err()
    );
    assert_eq!(end(&locks, End::Normally).await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn locals_and_arguments_drop_while_the_lock_is_held() {
    use std::cell::RefCell;

    #[derive(Default)]
    struct Seen {
        lease: RefCell<Option<distlock::Lease>>,
        held: RefCell<Vec<bool>>,
    }
    struct Probe<'a>(&'a Seen);
    impl Drop for Probe<'_> {
        fn drop(&mut self) {
            let held = self.0.lease.borrow().as_ref().unwrap().is_held();
            self.0.held.borrow_mut().push(held);
        }
    }
    impl Probe<'_> {
        #[distributed_lock(key = "k", locker = locks, lease = lease)]
        async fn run(
            self,
            _unused: Probe<'_>,
            _: Probe<'_>,
            (seen, ..): (&Seen, Probe<'_>),
            locks: &Locker,
            hang: bool,
        ) -> Result<(), Error> {
            seen.lease.replace(Some(lease));
            let _local = Probe(seen);
            if hang {
                std::future::pending::<()>().await;
            }
            Ok(())
        }
    }

    for hang in [false, true] {
        let (locks, seen) = (locker().await, Seen::default());
        let probe = || Probe(&seen);
        let call = probe().run(probe(), probe(), (&seen, probe()), &locks, hang);
        let outcome = tokio::time::timeout(Duration::from_millis(50), call).await;
        assert_eq!(outcome.is_err(), hang);
        assert_eq!(seen.held.take(), [true; 5]);
        assert!(!seen.lease.take().unwrap().is_held());
    }
}

#[tokio::test(start_paused = true)]
async fn a_nested_call_re_enters_and_concurrent_calls_exclude_each_other() {
    #[distributed_lock(key = "k", locker = locks)]
    async fn sleep_nested(locks: &Locker, depth: u8) -> Result<(), Error> {
        if depth > 0 {
            return Box::pin(sleep_nested(locks, depth - 1)).await;
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
        Ok(())
    }
    let locks = locker().await;
    let start = tokio::time::Instant::now();
    tokio::try_join!(sleep_nested(&locks, 2), sleep_nested(&locks, 2)).unwrap();
    assert_eq!(start.elapsed().as_secs(), 2);
}
