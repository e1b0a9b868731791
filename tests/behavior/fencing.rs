//! Each holder gets a higher fencing number than the holders before it.

use std::sync::{Arc, Mutex};

use distlock::ErrorKind;
use distlock_test_support::assert_fails;
use tokio::task::JoinSet;

use crate::fixture::{Fixture, KEY, SHORT_LEASE};

pub async fn numbers_rise_from_holder_to_holder_and_fit_an_i64(fx: &Fixture) {
    let numbers = Arc::new(Mutex::new(Vec::new()));
    let mut tasks = JoinSet::new();
    for locker in [&fx.locker, &fx.peer].repeat(20) {
        let (locker, numbers) = (locker.clone(), Arc::clone(&numbers));
        tasks.spawn(async move {
            let call = locker.lock(KEY).wait_forever().run(|lease| async move {
                let number = lease.fence().await.unwrap();
                numbers.lock().unwrap().push(i64::try_from(number).unwrap());
            });
            call.await.unwrap();
        });
    }
    tasks.join_all().await;
    let numbers = numbers.lock().unwrap();
    assert_eq!(numbers.len(), 40);
    assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
}

pub async fn a_released_lease_gets_no_number(fx: &Fixture) {
    let call = fx.locker.lock(KEY).run(|lease| async move { lease });
    let released = call.await.unwrap();
    let _next = fx.locker.lock(KEY).await.unwrap();
    assert_fails(released.fence().await, ErrorKind::Lost);
}

pub async fn the_successor_of_a_lost_lease_gets_a_higher_number(fx: &Fixture) {
    let request = fx.locker.lock(KEY).max_hold(SHORT_LEASE);
    let slow = request.await.unwrap();
    let earlier = slow.fence().await.unwrap();
    let next = fx.peer.lock(KEY).await.unwrap();
    assert_fails(slow.fence().await, ErrorKind::Lost);
    assert!(next.fence().await.unwrap() > earlier);
}
