//! For backends on which neither readers nor writers can starve the others.

use std::time::Duration;

use distlock::{Guard, LockRequest, Locker};
use distlock_test_support::soon;
use tokio::task::JoinSet;

use crate::fixture::{Fixture, KEY};

pub async fn a_stream_of_readers_does_not_starve_a_writer(fx: &Fixture) {
    let locker = fx.locker.clone();
    let mut current: Guard = locker.lock(KEY).shared().await.unwrap();
    // Each reader releases only once the next one holds the lock or has failed to get it, so the
    // lock never comes free by chance.
    let stream = tokio::spawn(async move {
        loop {
            let read = || locker.lock(KEY).shared();
            let next = read().wait(Duration::from_millis(50)).await;
            current.release().await.unwrap();
            current = match next {
                Ok(next) => next,
                Err(_) => read().await.unwrap(),
            };
            tokio::task::yield_now().await;
        }
    });
    let writer = soon("the writer acquires", fx.peer.lock(KEY).wait_forever()).await;
    assert!(writer.as_ref().unwrap().is_held());
    assert!(!stream.is_finished());
    stream.abort();
}

pub async fn a_stream_of_writers_does_not_starve_a_reader(fx: &Fixture) {
    let mut stream = JoinSet::new();
    let first = fx.locker.lock(KEY).await.unwrap();
    for _ in 0..3 {
        stream.spawn(write_forever(fx.locker.clone()));
    }
    let reader: LockRequest = fx.peer.lock(KEY).shared().wait_forever();
    let (reader, released) = tokio::join!(soon("the reader acquires", reader), first.release());
    released.unwrap();
    assert!(reader.unwrap().is_held());
    assert!(stream.try_join_next().is_none());
}

async fn write_forever(locker: Locker) {
    loop {
        let body = |_| tokio::time::sleep(Duration::from_millis(2));
        locker.lock(KEY).wait_forever().run(body).await.unwrap();
    }
}
