//! How a lock error reaches the caller.

use std::fmt::Display;
use std::time::Duration;

use distlock::{Error, ErrorKind, Locker, distributed_lock};

use crate::support::{Log, LogOnDrop, locker, require_send};

#[tokio::test]
async fn the_error_converts_into_the_functions_own_and_the_body_does_not_run() {
    #[derive(Debug, PartialEq)]
    struct Own(ErrorKind);
    impl From<Error> for Own {
        fn from(error: Error) -> Self {
            Self(error.kind())
        }
    }
    #[distributed_lock(key = "k", locker = locks, wait = "0s")]
    async fn f<E: From<Error>>(locks: &Locker, log: &Log) -> Result<(), E> {
        log.push("ran");
        Ok(())
    }
    let (locks, log) = (locker().await, Log::default());
    let _holder = locks.lock("k").await.unwrap();

    assert_eq!(f(&locks, &log).await, Err(Own(ErrorKind::Busy)));
    assert!(
        f::<anyhow::Error>(&locks, &log)
            .await
            .unwrap_err()
            .is::<Error>()
    );
    assert!(
        f::<Box<dyn std::error::Error>>(&locks, &log)
            .await
            .unwrap_err()
            .is::<Error>()
    );
    assert!(log.take().is_empty());
}

#[tokio::test]
async fn or_else_takes_a_function_or_an_unannotated_closure() {
    #[distributed_lock(key = "k", locker = locks, wait = "0s", or_else = drop)]
    async fn skip(locks: &Locker, log: &Log) {
        log.push("ran");
    }
    #[distributed_lock(key = "k", locker = locks, wait = "0s", or_else = |e| Box::new(e.key().is_some()))]
    async fn describe(locks: &Locker) -> Box<dyn Display> {
        Box::new("ran")
    }
    let (locks, log) = (locker().await, Log::default());
    let holder = locks.lock("k").await.unwrap();
    skip(&locks, &log).await;
    assert_eq!(describe(&locks).await.to_string(), "true");
    holder.release().await.unwrap();
    skip(&locks, &log).await;
    assert_eq!(log.take(), ["ran"]);
}

#[tokio::test(start_paused = true)]
async fn or_else_can_use_arguments_after_a_cancelled_body() {
    #[distributed_lock(
        key = "k", locker = locks, max_hold = "1s", lease = lease,
        or_else = |_| { steps.push(format!("{name} undone")); steps },
    )]
    async fn f(locks: &Locker, name: String, mut steps: Vec<String>, _n: LogOnDrop) -> Vec<String> {
        steps.push(format!("{name} began {}", lease.key()));
        std::future::pending().await
    }
    let log = Log::default();
    let locks = locker().await;
    let steps = require_send(f(&locks, "job".into(), Vec::new(), log.log_on_drop("n"))).await;
    assert_eq!(steps, ["job began k", "job undone"]);
    assert_eq!(log.take(), ["n"]);
}

#[tokio::test(start_paused = true)]
async fn or_else_can_use_a_mutable_receiver() {
    struct Job {
        locks: Locker,
        runs: u8,
        failures: u8,
    }
    impl Job {
        #[distributed_lock(key = "k", locker = self.locks, max_hold = "1s", or_else = |_| self.failures += 1)]
        async fn run(&mut self, time: Duration) {
            tokio::time::sleep(time).await;
            self.runs += 1;
        }
    }
    let mut job = Job {
        locks: locker().await,
        runs: 0,
        failures: 0,
    };
    job.run(Duration::ZERO).await;
    job.run(Duration::from_secs(2)).await;
    assert_eq!((job.runs, job.failures), (1, 1));
}
