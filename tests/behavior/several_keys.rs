//! `lock_all` acquires all of its keys, or none of them.

use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{assert_busy, assert_fails, assert_free, assert_freed, eventually};
use tokio::task::JoinSet;

use crate::fixture::Fixture;
use crate::occupancy::Occupancy;

// On a cluster these span two shards.
const KEYS: [&str; 3] = ["acct:a", "acct:b", "acct:c"];

pub async fn all_keys_are_held_and_each_is_fenced(fx: &Fixture) {
    let all = fx.locker.lock_all([KEYS, KEYS].concat()).await.unwrap();
    let mut numbers = Vec::new();
    for key in KEYS {
        assert_busy(&fx.peer, key).await;
        numbers.push(all.fence_key(key).await.unwrap());
    }
    assert_fails(all.fence_key("acct:d").await, ErrorKind::Invalid);
    all.release().await.unwrap();

    for (key, number) in KEYS.into_iter().zip(numbers) {
        let next = fx.peer.lock(key).wait(Duration::ZERO).await.unwrap();
        assert!(next.fence().await.unwrap() > number);
    }
}

pub async fn one_busy_key_leaves_the_others_free(fx: &Fixture) {
    let held = fx.peer.lock(KEYS[1]).await.unwrap();
    let request = fx.locker.lock_all(KEYS).wait(Duration::from_millis(100));
    let error = assert_fails(request.await, ErrorKind::Busy);
    assert_eq!(error.key(), Some(KEYS[1]));
    assert_free(&fx.peer, KEYS[0]).await;
    assert_free(&fx.peer, KEYS[2]).await;
    held.release().await.unwrap();
    fx.assert_nothing_is_left().await;
}

pub async fn no_order_of_keys_deadlocks(fx: &Fixture) {
    let occupancies = [(); 3].map(|()| Occupancy::default());
    let mut tasks = JoinSet::new();
    let pairs = [(0, 1), (1, 0), (1, 2), (2, 1), (2, 0), (0, 2)];
    for ((from, to), locker) in pairs.into_iter().zip([&fx.locker, &fx.peer].repeat(3)) {
        let (locker, occupancies) = (locker.clone(), occupancies.clone());
        tasks.spawn(async move {
            for _ in 0..10 {
                let request = locker.lock_all([KEYS[from], KEYS[to]]).wait_forever();
                let both = |_| async {
                    tokio::join!(
                        occupancies[from].occupy(|| ()),
                        occupancies[to].occupy(|| ())
                    )
                };
                request.run(both).await.unwrap();
            }
        });
    }
    tasks.join_all().await;
    assert_eq!(occupancies.map(|occupancy| occupancy.peak()), [1; 3]);
    fx.assert_nothing_is_left().await;
}

pub async fn a_nested_call_re_enters_the_keys_that_it_shares(fx: &Fixture) {
    let outer = fx.locker.lock_all(&KEYS[..2]).run(|_| async {
        let inner = fx.locker.lock_all(&KEYS[1..]).wait(Duration::ZERO);
        inner.run(|_| async {}).await.unwrap();
        let peer = fx.peer.clone();
        let outsider = tokio::spawn(async move {
            assert_busy(&peer, KEYS[1]).await;
            assert_free(&peer, KEYS[2]).await;
        });
        outsider.await.unwrap();
    });
    outer.await.unwrap();
}

pub async fn computed_keys_are_held_together_and_a_false_condition_holds_none(fx: &Fixture) {
    #[distlock::distributed_lock(
        key = ["<shop>:user:<user.trim()>", "<shop>:sku:<sku>"],
        with(shop = "{north}"),
        each(sku in skus),
        when = !skus.is_empty(),
        locker = fx.locker,
    )]
    async fn checkout(fx: &Fixture, user: &str, skus: &[&str]) -> Result<usize, distlock::Error> {
        let mut held = 0;
        for key in ["{north}:user:ада", "{north}:sku:*", "{north}:sku:'; --"] {
            held += usize::from(fx.peer.status(key).await?.is_some());
        }
        Ok(held)
    }
    assert_eq!(checkout(fx, " ада ", &["*", "'; --"]).await.unwrap(), 3);
    assert_eq!(checkout(fx, " ада ", &[]).await.unwrap(), 0);
    fx.assert_nothing_is_left().await;
}

pub async fn a_call_holds_no_later_key_while_it_waits(fx: &Fixture) {
    let keys = Vec::from_iter((10..50).map(|n| format!("acct:{n}")));
    let busy = fx.peer.lock(&keys[20]).await.unwrap();
    let all = tokio::spawn(fx.locker.lock_all(&keys).wait_forever().into_future());
    eventually("it has the earlier keys", async || {
        fx.peer.status(&keys[19]).await.unwrap().is_some()
    })
    .await;
    // The holder of the busy key goes on in the order of the keys, as a call of any release does.
    for key in &keys[21..] {
        assert_freed(&fx.peer, key).await;
    }
    busy.release().await.unwrap();

    let all = all.await.unwrap().unwrap();
    for key in &keys {
        assert_busy(&fx.peer, key).await;
    }
    all.release().await.unwrap();
    fx.assert_nothing_is_left().await;
}

pub async fn calls_with_many_keys_in_common_do_not_deadlock(fx: &Fixture) {
    let occupancy = Occupancy::default();
    let mut tasks = JoinSet::new();
    for (task, locker) in [&fx.locker, &fx.peer].repeat(2).into_iter().enumerate() {
        let (locker, occupancy) = (locker.clone(), occupancy.clone());
        // Each call has a first key of its own, so the calls meet among the keys that they try together.
        let common = (0..6).filter(|&n| n != task).map(|n| format!("b:{n}"));
        let keys = Vec::from_iter(common.chain([format!("a:{task}")]));
        tasks.spawn(async move {
            for _ in 0..5 {
                let request = locker.lock_all(&keys).wait_forever();
                request.run(|_| occupancy.occupy(|| ())).await.unwrap();
            }
        });
    }
    tasks.join_all().await;
    assert_eq!(occupancy.peak(), 1);
    fx.assert_nothing_is_left().await;
}
