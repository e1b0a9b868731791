//! Each option reaches the lock request.

use std::sync::Arc;
use std::time::Duration;

use distlock::{Error, ErrorKind, Locker, distributed_lock};
use tokio::time::{Instant, sleep};

use crate::support::{is_held, locker};

#[tokio::test(start_paused = true)]
async fn wait_takes_a_string_an_expression_or_the_lockers_default() {
    #[distributed_lock(key = "k", locker = locks, wait = "1m 1.5s")]
    async fn text(locks: &Locker) -> Result<(), Error> {
        Ok(())
    }
    #[distributed_lock(key = "k", locker = locks, wait = Duration::from_secs(seconds))]
    async fn expression(locks: &Locker, (seconds, _): (u64, u8)) -> Result<(), Error> {
        Ok(())
    }
    #[distributed_lock(key = "k", locker = locks)]
    async fn unset(locks: &Locker) -> Result<(), Error> {
        Ok(())
    }
    async fn seconds_until_busy(call: impl Future<Output = Result<(), Error>>) -> u64 {
        let start = Instant::now();
        assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Busy);
        start.elapsed().as_secs()
    }

    let builder = Locker::builder("memory://").wait(Duration::from_secs(9));
    let locks = builder.connect().await.unwrap();
    let _holder = locks.lock("k").await.unwrap();
    assert_eq!(seconds_until_busy(text(&locks)).await, 61);
    assert_eq!(seconds_until_busy(expression(&locks, (3, 0))).await, 3);
    assert_eq!(seconds_until_busy(unset(&locks)).await, 9);
}

#[tokio::test(start_paused = true)]
async fn waiting_forever_outlasts_a_long_holder() {
    #[distributed_lock(key = "k", locker = locks, wait = "forever")]
    async fn wait_forever(locks: &Locker) -> Result<Instant, Error> {
        Ok(Instant::now())
    }
    let locks = locker().await;
    let holder = locks.lock("k").await.unwrap();
    let start = Instant::now();
    let release = async {
        sleep(Duration::from_secs(600)).await;
        holder.release().await
    };
    let (entered, ()) = tokio::try_join!(wait_forever(&locks), release).unwrap();
    assert_eq!((entered - start).as_secs(), 600);
}

#[tokio::test]
async fn a_ttl_expression_is_checked_by_the_runtime() {
    #[distributed_lock(key = "k", locker = locks, ttl = ttl)]
    async fn f(locks: &Locker, ttl: Duration) -> Result<(), Error> {
        Ok(())
    }
    let locks = locker().await;
    assert!(f(&locks, Duration::from_secs(1)).await.is_ok());
    assert_eq!(
        f(&locks, Duration::ZERO).await.unwrap_err().kind(),
        ErrorKind::Invalid
    );
}

#[tokio::test(start_paused = true)]
async fn past_max_hold_the_body_is_cancelled_unless_told_to_finish() {
    #[distributed_lock(key = "a", locker = locks, max_hold = "1s", on_lost = "cancel")]
    async fn cancelled(locks: &Locker) -> Result<(), Error> {
        sleep(Duration::from_secs(2)).await;
        Ok(())
    }
    #[distributed_lock(key = "b", locker = locks, max_hold = "1s", on_lost = "finish", lease = l)]
    async fn finished(locks: &Locker) -> Result<bool, Error> {
        sleep(Duration::from_secs(2)).await;
        Ok(l.is_held())
    }
    let locks = locker().await;
    assert_eq!(cancelled(&locks).await.unwrap_err().kind(), ErrorKind::Lost);
    assert!(!finished(&locks).await.unwrap());
}

#[tokio::test]
async fn the_locker_is_borrowed_whether_owned_or_shared() {
    #[distributed_lock(key = "k", locker = locks)]
    async fn owned(locks: Locker) -> Result<bool, Error> {
        Ok(is_held(&locks, "k").await)
    }
    #[distributed_lock(key = "k", locker = locks)]
    async fn shared(locks: Arc<Locker>) -> Result<bool, Error> {
        Ok(is_held(&locks, "k").await)
    }
    assert!(owned(locker().await).await.unwrap());
    assert!(shared(Arc::new(locker().await)).await.unwrap());
}

#[tokio::test]
async fn a_re_exported_crate_works_without_the_prelude() {
    #[no_implicit_prelude]
    mod user {
        #[::distlock::distributed_lock(
            key = "<id>", crate = facade::locks, locker = locks, lease = lease, on_lost = "finish"
        )]
        pub async fn f(locks: &facade::locks::Locker, id: u8) -> Outcome {
            Outcome::Ok(lease.key() == "7")
        }
        type Outcome = ::core::result::Result<bool, facade::locks::Error>;
        mod facade {
            pub use ::distlock as locks;
        }
    }
    assert!(user::f(&locker().await, 7).await.unwrap());
}
