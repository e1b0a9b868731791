//! Any text is a key.

use std::collections::BTreeSet;
use std::time::Duration;

use distlock::ErrorKind;
use distlock_test_support::{assert_busy, assert_fails, assert_free};

use crate::fixture::Fixture;

/// Holds all the keys at once, so that if two of them name the same lock, the second is busy.
async fn assert_distinct_locks(fx: &Fixture, keys: impl IntoIterator<Item = String>) {
    let mut guards = Vec::new();
    for key in keys {
        let guard = fx.locker.lock(&key).wait(Duration::ZERO).await;
        guards.push((guard.unwrap_or_else(|e| panic!("{key:?}: {e:?}")), key));
    }
    for (guard, key) in guards {
        assert_eq!(guard.key(), key);
        assert_busy(&fx.peer, &key).await;
        guard.release().await.unwrap();
        assert_free(&fx.peer, &key).await;
    }
    fx.assert_nothing_is_left().await;
}

pub async fn awkward_keys_are_all_different_locks(fx: &Fixture) {
    #[rustfmt::skip]
    let keys = [
        "a", "A", "a ", " a", " ", "a\0", "\0", "a\n", "a\r\nb", "'a'", "\"a\"", "a\\",
        "{a}", "{", "}", "{}", "a{}b", "}{", "*", "a*", "?", "[a]", ":", "a:", "lock:a",
        ".", "..", "a/b", "a/../a", "a%2Fb", "a_b", "a.lock", "a:queue", "a\u{ff}",
        "\u{e9}", "e\u{301}", "优惠券", "قفل", "🔒",
    ];
    assert_distinct_locks(fx, keys.map(String::from)).await;
}

pub async fn random_keys_are_all_different_locks(fx: &Fixture) {
    let alphabet: Vec<char> = "aA:{}/.%*\n\0\u{ff}券".chars().collect();
    let mut random = fastrand::Rng::with_seed(10);
    let mut key = || -> String {
        (0..random.usize(1..5))
            .map(|_| alphabet[random.usize(..alphabet.len())])
            .collect()
    };
    let keys: BTreeSet<_> = (0..100).map(|_| key()).collect();
    assert_distinct_locks(fx, keys).await;
}

pub async fn the_longest_keys_differ_by_their_last_byte(fx: &Fixture) {
    let common_start = "k".repeat(4095);
    assert_distinct_locks(
        fx,
        [
            format!("{common_start}a"),
            format!("{common_start}b"),
            common_start,
        ],
    )
    .await;
}

pub async fn an_empty_or_oversized_key_is_invalid(fx: &Fixture) {
    // The limit is in bytes: the last key has only 1,366 characters.
    for key in [String::new(), "k".repeat(4097), "券".repeat(1366)] {
        assert_fails(fx.locker.lock(&key).await, ErrorKind::Invalid);
        assert_fails(fx.locker.status(&key).await, ErrorKind::Invalid);
    }
    fx.assert_nothing_is_left().await;
}
