//! The attribute beside itself and beside `#[tracing::instrument]`.

use distlock::{Error, Locker, distributed_lock};
use tracing::Span;

use crate::support::{Log, LogOnDrop, is_held, locker};

#[distributed_lock(key = "top:<a>", locker = locks, wait = "0s", lease = top)]
#[distlock::distributed_lock(key = "bottom:<b>", locker = locks, wait = "0s", lease = bottom)]
async fn both(locks: &Locker, (a, _): (u8, u8), mut b: String) -> Result<bool, Error> {
    b.clear();
    Ok(top.is_held() && bottom.is_held() && b.is_empty())
}

#[tokio::test]
async fn stacked_locks_are_all_held_and_all_released() {
    let locks = locker().await;
    assert!(both(&locks, (1, 0), "2".into()).await.unwrap());
    assert!(!is_held(&locks, "top:1").await);
    assert!(!is_held(&locks, "bottom:2").await);
}

#[tokio::test]
async fn stacked_locks_are_acquired_from_the_top() {
    let locks = locker().await;
    let top = locks.lock("top:1").await.unwrap();
    let _bottom = locks.lock("bottom:2").await.unwrap();
    assert_eq!(
        both(&locks, (1, 0), "2".into()).await.unwrap_err().key(),
        Some("top:1")
    );
    top.release().await.unwrap();
    assert_eq!(
        both(&locks, (1, 0), "2".into()).await.unwrap_err().key(),
        Some("bottom:2")
    );
    assert!(!is_held(&locks, "top:1").await);
}

#[tokio::test]
async fn a_renamed_attribute_stacks_too() {
    use distlock::distributed_lock as lock;

    #[lock(key = "a:<a>", locker = locks)]
    #[lock(key = "b:<b>", locker = locks)]
    async fn f(locks: &Locker, (a, b): (u8, u8)) -> Result<bool, Error> {
        Ok(is_held(locks, &format!("a:{a}")).await && is_held(locks, &format!("b:{b}")).await)
    }
    assert!(f(&locker().await, (1, 2)).await.unwrap());
}

#[tokio::test]
async fn instrument_records_the_same_fields_in_either_order() {
    async fn observe(locks: &Locker) -> Result<(bool, Vec<&'static str>), Error> {
        let fields = Span::current().metadata().unwrap().fields();
        Ok((
            is_held(locks, "k:1").await,
            fields.iter().map(|field| field.name()).collect(),
        ))
    }
    type Observed = Result<(bool, Vec<&'static str>), Error>;

    #[tracing::instrument(skip(locks))]
    #[distributed_lock(key = "k:<id>", locker = locks)]
    async fn above(locks: &Locker, (id, _): (u8, LogOnDrop), _: LogOnDrop) -> Observed {
        observe(locks).await
    }
    #[distributed_lock(key = "k:<id>", locker = locks)]
    #[tracing::instrument(skip(locks))]
    async fn below(locks: &Locker, (id, _): (u8, LogOnDrop), _: LogOnDrop) -> Observed {
        observe(locks).await
    }
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    let (locks, log) = (locker().await, Log::default());
    let n = || log.log_on_drop("n");
    assert_eq!(
        above(&locks, (1, n()), n()).await.unwrap(),
        (true, vec!["id"])
    );
    assert_eq!(
        below(&locks, (1, n()), n()).await.unwrap(),
        (true, vec!["id"])
    );
}
