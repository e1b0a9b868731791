//! Trait methods, and other functions that return a future.

use std::rc::Rc;

use async_trait::async_trait;
use distlock::{Error, Locker, distributed_lock};
use futures_util::future::BoxFuture;
use tokio::task::yield_now;

use crate::support::{is_held, locker, require_send};

struct Service {
    locks: Locker,
}

async fn service() -> Service {
    Service {
        locks: locker().await,
    }
}

async fn held_after_an_await(locks: &Locker, key: &str) -> Result<bool, Error> {
    yield_now().await;
    Ok(is_held(locks, key).await)
}

#[tokio::test]
async fn native_trait_methods_are_locked() {
    trait Native {
        fn locks(&self) -> &Locker;
        fn required(&self, id: u8) -> impl Future<Output = Result<bool, Error>> + Send;
        #[distributed_lock(key = "provided", locker = self.locks())]
        async fn provided(&self) -> Result<bool, Error> {
            held_after_an_await(self.locks(), "provided").await
        }
    }
    impl Native for Service {
        fn locks(&self) -> &Locker {
            &self.locks
        }
        #[distributed_lock(key = "k:<id>", locker = self.locks)]
        async fn required(&self, id: u8) -> Result<bool, Error> {
            held_after_an_await(&self.locks, "k:1").await
        }
    }
    let service = service().await;
    assert!(require_send(service.required(1)).await.unwrap());
    assert!(service.provided().await.unwrap());
}

#[tokio::test]
async fn async_trait_methods_hold_the_lock_across_their_awaits() {
    #[async_trait]
    trait Boxed: Sync {
        async fn plain(&self, name: String) -> Result<bool, Error>;
        async fn patterned(&mut self, pair: (u8, String), ignored: u8) -> anyhow::Result<String>;
        async fn skipping(&self, id: u8) -> u8;
        #[distributed_lock(key = "provided", locker = locks)]
        async fn provided(&self, locks: &Locker) -> Result<bool, Error> {
            held_after_an_await(locks, "provided").await
        }
    }
    #[async_trait]
    impl Boxed for Service {
        #[distributed_lock(key = "k:<name>", locker = self.locks)]
        async fn plain(&self, name: String) -> Result<bool, Error> {
            held_after_an_await(&self.locks, "k:a").await
        }
        #[distributed_lock(key = "k:<id>:<name>", locker = self.locks, lease = lease)]
        async fn patterned(
            &mut self,
            (id, mut name): (u8, String),
            _: u8,
        ) -> anyhow::Result<String> {
            name.push_str(lease.key());
            Ok(name)
        }
        #[distributed_lock(key = "busy", locker = self.locks, wait = "0s", or_else = |_| id)]
        async fn skipping(&self, id: u8) -> u8 {
            0
        }
    }
    let service = service().await;
    let locks = service.locks.clone();
    let mut service: Box<dyn Boxed + Send> = Box::new(service);

    let unpolled = service.plain("a".into());
    assert!(!is_held(&locks, "k:a").await);
    assert!(unpolled.await.unwrap());
    assert!(!is_held(&locks, "k:a").await);
    assert!(service.provided(&locks).await.unwrap());
    assert_eq!(
        service.patterned((1, "n".into()), 0).await.unwrap(),
        "nk:1:n"
    );
    let _holder = locks.lock("busy").await.unwrap();
    assert_eq!(service.skipping(7).await, 7);
}

#[tokio::test]
async fn async_trait_methods_need_not_be_send() {
    #[async_trait(?Send)]
    trait Local {
        async fn run(&self, key: Rc<str>) -> Result<bool, Error>;
    }
    #[async_trait(?Send)]
    impl Local for Service {
        #[distributed_lock(key = "<key>", locker = self.locks)]
        async fn run(&self, key: Rc<str>) -> Result<bool, Error> {
            held_after_an_await(&self.locks, &key).await
        }
    }
    assert!(service().await.run("k".into()).await.unwrap());
}

#[tokio::test]
async fn async_trait_methods_stack_with_instrument_in_either_order() {
    #[async_trait]
    trait Traced {
        async fn above(&self, pair: (u8, u8)) -> Result<bool, Error>;
        async fn below(&self, pair: (u8, u8)) -> Result<bool, Error>;
    }
    #[async_trait]
    impl Traced for Service {
        #[tracing::instrument(skip_all)]
        #[distributed_lock(key = "<a>:<b>", locker = self.locks)]
        async fn above(&self, (a, b): (u8, u8)) -> Result<bool, Error> {
            held_after_an_await(&self.locks, &format!("{a}:{b}")).await
        }
        #[distributed_lock(key = "<a>:<b>", locker = self.locks)]
        #[tracing::instrument(skip_all)]
        async fn below(&self, (a, b): (u8, u8)) -> Result<bool, Error> {
            held_after_an_await(&self.locks, &format!("{a}:{b}")).await
        }
    }
    let service = service().await;
    assert!(service.above((1, 2)).await.unwrap());
    assert!(service.below((1, 2)).await.unwrap());
}

#[tokio::test]
async fn a_hand_written_future_is_locked_inside() {
    #[distributed_lock(key = "k:<id>", locker = locks)]
    fn boxed(locks: &Locker, id: u8) -> BoxFuture<'_, Result<bool, Error>> {
        Box::pin(async move { held_after_an_await(locks, "k:1").await })
    }
    #[distributed_lock(key = "k", locker = locks)]
    #[allow(clippy::manual_async_fn)]
    fn opaque(locks: &Locker) -> impl Future<Output = Result<bool, Error>> {
        async move { held_after_an_await(locks, "k").await }
    }
    let locks = locker().await;
    assert!(boxed(&locks, 1).await.unwrap());
    assert!(opaque(&locks).await.unwrap());
}
