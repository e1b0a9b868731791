//! What each case is given, and what is checked after it.

use std::time::Duration;

use distlock::{Locker, LockerBuilder};
use distlock_test_support::{Flavor, LONG, PATIENCE, eventually};

use crate::deployments::Deployment;

/// The key of every case that needs only one.
pub const KEY: &str = "coupon:7";

/// A `ttl` short enough to outlast, and long enough to renew on a loaded machine.
pub const SHORT_TTL: Duration = Duration::from_secs(1);

const HUNG: Duration = Duration::from_secs(60);

pub struct Fixture {
    pub locker: Locker,
    /// Stands for another process, where the backend has such a thing.
    pub peer: Locker,
    deployment: Box<dyn Deployment>,
}

impl Fixture {
    /// Runs one case on a fresh deployment.
    pub fn run(deployment: impl Deployment + 'static, case: impl AsyncFnOnce(&Self)) {
        Flavor::MultiThread.runtime().block_on(async {
            let locker = connect(&deployment).await;
            let fixture = Self {
                peer: another(&deployment, &locker).await,
                locker,
                deployment: Box::new(deployment),
            };
            let outcome = tokio::time::timeout(HUNG, case(&fixture)).await;
            outcome.expect("the case hung");
        });
    }

    pub fn url(&self) -> String {
        self.deployment.url()
    }

    /// One more like [`peer`](Self::peer).
    pub async fn another_peer(&self) -> Locker {
        another(&*self.deployment, &self.locker).await
    }

    /// A `Locker` that passes a lease between its tasks for this long.
    pub async fn with_local_handoff(&self, turn: Duration) -> Locker {
        let builder = builder(&*self.deployment).local_handoff(turn);
        builder.connect().await.unwrap()
    }

    pub async fn assert_nothing_is_left(&self) {
        let mut seen = Vec::new();
        eventually("the store is empty", async || {
            let left = self.deployment.leftovers();
            if left != seen {
                println!("left in the store: {left:?}");
                seen = left;
            }
            seen.is_empty()
        })
        .await;
    }
}

fn builder(deployment: &dyn Deployment) -> LockerBuilder {
    let builder = Locker::builder(deployment.url()).ttl(LONG).wait(PATIENCE);
    builder.request_timeout(PATIENCE)
}

async fn connect(deployment: &dyn Deployment) -> Locker {
    builder(deployment).connect().await.unwrap()
}

async fn another(deployment: &dyn Deployment, first: &Locker) -> Locker {
    if deployment.is_shared() {
        connect(deployment).await
    } else {
        first.clone()
    }
}
