//! The store and the lockers that each case is given.

use std::cell::RefCell;
use std::time::Duration;

use distlock::{Locker, LockerBuilder};
use distlock_test_support::{Flavor, eventually};
pub use distlock_test_support::{KEY, builder};

use crate::deployments::Deployment;

/// A `ttl` or `max_hold` that a case waits out. It leaves a loaded machine seconds to acquire or
/// renew the lock.
pub const SHORT_LEASE: Duration = Duration::from_secs(3);

/// A case that takes this long has hung. It is below [`LONG`], so that no case passes because a
/// leaked lock has expired.
const CASE_TIMEOUT: Duration = Duration::from_secs(110);

pub struct Fixture {
    pub locker: Locker,
    /// Plays the part of another process. On `memory://` it is a clone of `locker`.
    pub peer: Locker,
    /// Every locker that the fixture has connected.
    lockers: RefCell<Vec<Locker>>,
    deployment: Box<dyn Deployment>,
}

impl Fixture {
    /// Runs one case on a deployment of its own.
    pub fn run(deployment: impl Deployment + 'static, case: impl AsyncFnOnce(&Self)) {
        let runtime = Flavor::MultiThread.runtime();
        let fixture = runtime.block_on(async {
            let fixture = Self::new(Box::new(deployment)).await;
            let outcome = tokio::time::timeout(CASE_TIMEOUT, case(&fixture)).await;
            outcome.expect("the case hung");
            fixture
        });
        // This drops the case's remaining tasks, which begins the release of their locks.
        drop(runtime);

        // The releases must end before the servers stop. Otherwise the library would go on retrying
        // them, and would delay the exit of the test binary by twice the request timeout.
        Flavor::CurrentThread.runtime().block_on(async {
            for locker in fixture.lockers.take() {
                locker.shutdown().await;
            }
        });
    }

    async fn new(deployment: Box<dyn Deployment>) -> Self {
        let locker = builder(&deployment.url()).connect().await.unwrap();
        let mut fixture = Self {
            peer: locker.clone(),
            lockers: RefCell::new(vec![locker.clone()]),
            locker,
            deployment,
        };
        fixture.peer = fixture.another_peer().await;
        fixture
    }

    pub fn url(&self) -> String {
        self.deployment.url()
    }

    /// One more locker like [`peer`](Self::peer).
    pub async fn another_peer(&self) -> Locker {
        if self.deployment.is_shared() {
            self.connect(builder(&self.url())).await
        } else {
            self.locker.clone()
        }
    }

    /// A new locker that hands a lease off between its tasks for this long after the grant. On
    /// `memory://` it has a store of its own.
    pub async fn with_local_handoff(&self, period: Duration) -> Locker {
        self.connect(builder(&self.url()).local_handoff(period))
            .await
    }

    /// Connects a locker that the fixture shuts down after the case.
    pub async fn connect(&self, builder: LockerBuilder) -> Locker {
        let locker = builder.connect().await.unwrap();
        self.lockers.borrow_mut().push(locker.clone());
        locker
    }

    /// What the store has for individual keys.
    pub async fn stored_keys(&self) -> Vec<String> {
        if let Some(keys) = self.deployment.stored_keys() {
            return keys;
        }
        // Each locker is a store of its own, which only that locker can list.
        let lockers = self.lockers.borrow().clone();
        let mut keys = Vec::new();
        for locker in lockers {
            let held = locker.list("").await.unwrap();
            keys.extend(held.into_iter().map(|status| status.key));
        }
        keys
    }

    /// Waits until the store has nothing left for any key.
    pub async fn assert_nothing_is_left(&self) {
        let mut seen = Vec::new();
        eventually("the store is empty", async || {
            let left = self.stored_keys().await;
            if left != seen {
                println!("left in the store: {left:?}");
                seen = left;
            }
            seen.is_empty()
        })
        .await;
    }
}
