//! Which `min_hold` a failed body cancels. The behaviour suite tests the release on every store.

use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{anyhow, ensure};
use distlock::{Locker, distributed_lock};
use distlock_test_support::LONG;
use futures_util::FutureExt;

use crate::support::{is_held, locker};

#[distributed_lock(key = "form", min_hold = "1h", release_on_err, locker = locks)]
async fn submit(
    locks: &Locker,
    body: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    body.await
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_cancelled_keeps_the_key_even_if_a_panic_beside_it_is_the_cause() {
    let locks = locker().await;
    assert!(
        tokio::time::timeout(LONG, submit(&locks, pending()))
            .await
            .is_err()
    );
    assert!(is_held(&locks, "form").await);

    let locks = locker().await;
    let both = async { tokio::join!(submit(&locks, pending()), async { panic!("beside it") }) };
    assert!(AssertUnwindSafe(both).catch_unwind().await.is_err());
    assert!(is_held(&locks, "form").await);
}

#[tokio::test(start_paused = true)]
async fn a_failure_cancels_only_the_min_hold_of_its_own_call() {
    let failure = || async { Err(anyhow!("no")) };
    // With the paused clock, the `min_hold`s of the first pair end at the very same instant.
    for min_hold in [Duration::from_secs(3600), LONG] {
        let locks = locker().await;
        let outer = locks.lock("form").min_hold(min_hold);
        assert!(
            outer
                .run(|_| submit(&locks, failure()))
                .await
                .unwrap()
                .is_err()
        );
        let status = locks.status("form").await.unwrap().unwrap();
        assert_eq!(status.time_left, Some(min_hold));

        let locks = locker().await;
        let inner = locks.lock("form").min_hold(min_hold).run(|_| failure());
        assert!(submit(&locks, async { inner.await? }).await.is_err());
        let status = locks.status("form").await.unwrap().unwrap();
        assert_eq!(status.time_left, Some(min_hold));
    }
}

#[tokio::test]
async fn it_works_on_a_blocking_and_on_a_detached_body() {
    #[distributed_lock(key = "<name>", min_hold = "1h", release_on_err, locker = locks, or_else = |_| Err(anyhow!("{name}")))]
    fn blocking(locks: &Locker, name: String) -> anyhow::Result<()> {
        assert_ne!(name, "panics");
        ensure!(name == "succeeds");
        Ok(())
    }

    #[distributed_lock(key = "d:<name>", min_hold = "1h", release_on_err, detach, locker = locks, lease = lease)]
    async fn detached(locks: Locker, name: &'static str) -> anyhow::Result<()> {
        assert!(name != "panics" && lease.is_held());
        ensure!(name == "succeeds");
        Ok(())
    }

    let locks = locker().await;
    for name in ["succeeds", "fails", "panics"] {
        let _ = catch_unwind(AssertUnwindSafe(|| blocking(&locks, name.into())));
        let _ = tokio::spawn(detached(locks.clone(), name)).await;
        assert_eq!(is_held(&locks, name).await, name == "succeeds");
        assert_eq!(
            is_held(&locks, &format!("d:{name}")).await,
            name == "succeeds"
        );
    }
}
