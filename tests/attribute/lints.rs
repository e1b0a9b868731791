//! Under strict lints, the attribute adds no warning and hides none.
//!
//! Only `cargo clippy` checks the clippy lints. It fails if an `#[expect]` here is not fulfilled.

#![deny(
    clippy::pedantic,
    clippy::nursery,
    clippy::panic,
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::unreachable,
    clippy::shadow_same,
    clippy::let_underscore_untyped,
    unused,
    unused_qualifications,
    unused_results,
    unfulfilled_lint_expectations
)]

use distlock::{Error, Locker, distributed_lock};

use crate::support::global;

struct Service(Locker);

impl Service {
    #[distributed_lock(key = "lint:<name>", locker = self.0, ttl = "2m", or_else = |_| 0)]
    async fn owned(self, name: String, _ignored: String, _: ()) -> usize {
        const ITEM_FIRST: usize = 1;
        ITEM_FIRST
    }
}

#[distributed_lock(key = "lint:<id>", wait = "60s", max_hold = "1day", on_lost = "finish")]
async fn clean((id, mut count, _): (u8, u8, u8), only_here: &str) -> Result<usize, Error> {
    count += 1;
    Ok(usize::from(count) + only_here.len())
}

#[distributed_lock(key = "lint:unit", or_else = drop)]
async fn unit(out: &mut u8) {
    *out = 1;
}

#[distributed_lock(key = "lint:unwrap")]
#[expect(clippy::unwrap_used, clippy::cast_lossless, clippy::panic)]
async fn careless(value: Option<u8>) -> Result<u64, Error> {
    match value.unwrap() {
        0 => panic!("zero"),
        other => Ok(other as u64),
    }
}

#[distributed_lock(key = "lint:unused")]
#[expect(unused_variables)]
async fn unused_argument(unused: String) -> Result<u8, Error> {
    Ok(1)
}

#[distributed_lock(key = "lint:mut")]
#[expect(unused_mut)]
async fn needless_mut(mut text: String) -> Result<String, Error> {
    Ok(text)
}

#[distributed_lock(
    key = ["lint:<name.len()>:<size>", "lint:<size>:item:<item>"],
    with(size = items.len()),
    each(item in &items),
    when = !name.is_empty(),
    min_hold = "10ms",
    release_on_err,
    detach,
)]
async fn computed(name: String, items: Vec<u8>, _ignored: String) -> Result<u8, Error> {
    Ok(1)
}

#[distributed_lock(key = "lint:<next>", with(next = id + 1), min_hold = "10ms", release_on_err)]
fn blocking(id: u8, text: String) -> Result<String, Error> {
    Ok(text)
}

#[distributed_lock(key = "lint:blocking:unit", or_else = drop)]
fn blocking_unit(out: &mut u8) {
    *out = 2;
}

#[tokio::test]
async fn strictly_linted_functions_run() -> Result<(), Error> {
    let service = Service(global().await.clone());
    assert_eq!(service.owned(String::new(), String::new(), ()).await, 1);
    assert_eq!(clean((1, 1, 1), "a").await?, 3);
    let mut out = 0;
    unit(&mut out).await;
    assert_eq!(out, 1);
    blocking_unit(&mut out);
    assert_eq!(out, 2);
    assert_eq!(computed("a".into(), vec![1], String::new()).await?, 1);
    assert_eq!(blocking(40, "a".into())?, "a");
    assert_eq!(careless(Some(2)).await?, 2);
    assert_eq!(unused_argument(String::new()).await?, 1);
    assert_eq!(needless_mut("a".into()).await?, "a");
    Ok(())
}
