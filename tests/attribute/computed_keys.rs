//! Placeholders that call methods, and those that `with` and `each` define.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use distlock::{Error, ErrorKind, Locker, distributed_lock};
use distlock_test_support::assert_fails;

use crate::support::{Log, held_keys, locker, require_send};

struct Request<T>(T);

impl<T> Request<T> {
    fn get_ref(&self) -> &T {
        &self.0
    }
}

struct Cart {
    email: String,
    skus: Vec<u32>,
    coupon: Option<String>,
}

fn cart(skus: &[u32], coupon: Option<&str>) -> Cart {
    Cart {
        email: " Ada@Example.com".into(),
        skus: skus.to_vec(),
        coupon: coupon.map(String::from),
    }
}

type Held = Result<Vec<String>, Error>;

#[tokio::test]
async fn a_placeholder_calls_methods_and_leaves_the_argument_to_the_body() {
    #[distributed_lock(
        key = "<request.get_ref().email.trim().to_lowercase()>:<file.display()>",
        locker = locks,
    )]
    async fn call(locks: &Locker, request: Request<Cart>, file: &Path) -> Held {
        drop(request);
        Ok(held_keys(locks).await)
    }
    let held = call(&locker().await, Request(cart(&[], None)), Path::new("a/b")).await;
    assert_eq!(held.unwrap(), ["ada@example.com:a/b"]);
}

#[tokio::test]
async fn with_defines_placeholders_from_constants_task_locals_and_arguments() {
    const REGION: &str = "eu";
    tokio::task_local!(static SHOP: u8);

    #[distributed_lock(
        key = "<region>:<shop>:<user.len()>:<email>",
        with(region = REGION, shop = SHOP.get(), email = cart.email, user = email.to_lowercase().trim(),),
        locker = locks,
    )]
    async fn call(locks: &Locker, cart: Cart) -> Held {
        drop(cart.email);
        Ok(held_keys(locks).await)
    }
    let held = SHOP.scope(3, call(&locker().await, cart(&[], None))).await;
    assert_eq!(held.unwrap(), ["eu:3:15: Ada@Example.com"]);
}

#[tokio::test]
async fn a_name_of_with_hides_an_argument_from_the_key_and_not_from_the_body() {
    #[distributed_lock(key = "<email>", with(email = email.to_lowercase()), locker = locks, lease = lease)]
    async fn call(locks: &Locker, (email, _): (String, u8)) -> Result<[String; 2], Error> {
        Ok([lease.key().into(), email])
    }
    let seen = call(&locker().await, ("Ada".into(), 0)).await;
    assert_eq!(seen.unwrap(), ["ada", "Ada"]);
}

#[tokio::test]
async fn each_expression_is_evaluated_once_and_in_order() {
    #[distributed_lock(
        each(n in { log.push("each"); [1, 2] }),
        key = ["<a>:x:<n>", "<a>:y:<n>", "<a>:<a>"],
        with(a = { log.push("with"); 7 }),
        when = { log.push("when"); true },
        locker = locks,
    )]
    async fn call(locks: &Locker, log: &Log) -> Held {
        Ok(held_keys(locks).await)
    }
    let log = Log::default();
    let held = call(&locker().await, &log).await.unwrap();
    assert_eq!(held, ["7:7", "7:x:1", "7:x:2", "7:y:1", "7:y:2"]);
    assert_eq!(log.take(), ["when", "with", "each"]);
}

#[tokio::test]
async fn a_computed_value_may_await_or_fail_and_need_not_be_send() {
    #[distributed_lock(
        key = "<id>:<local>:<item>",
        with(id = async { text.parse::<u8>() }.await?, local = Rc::new(1)),
        each(item in [Rc::new(2)]),
        locker = locks,
    )]
    async fn call(locks: &Locker, text: &str) -> anyhow::Result<Vec<String>> {
        Ok(held_keys(locks).await)
    }
    let locks = locker().await;
    assert_eq!(require_send(call(&locks, "07")).await.unwrap(), ["7:1:2"]);
    assert!(call(&locks, "x").await.is_err());
}

#[distributed_lock(
    key = ["cart", "sku:<sku>", "coupon:<coupon>"],
    each(sku in &cart.skus, coupon in &cart.coupon),
    wait = "0s",
    locker = locks,
)]
async fn checkout(locks: &Locker, cart: Cart) -> Held {
    Ok(held_keys(locks).await)
}

#[tokio::test]
async fn each_gives_one_key_for_every_item_of_a_list_or_an_option() {
    let locks = locker().await;
    let held = checkout(&locks, cart(&[2, 1, 2], Some("<sku>{a}*"))).await;
    assert_eq!(
        held.unwrap(),
        ["cart", "coupon:<sku>{a}*", "sku:1", "sku:2"]
    );
    assert_eq!(checkout(&locks, cart(&[], None)).await.unwrap(), ["cart"]);
    assert_eq!(held_keys(&locks).await, [""; 0]);
}

#[tokio::test]
async fn one_busy_item_leaves_the_other_keys_free() {
    let locks = locker().await;
    let _held = locks.lock("sku:2").await.unwrap();
    let error = assert_fails(checkout(&locks, cart(&[1, 2], None)).await, ErrorKind::Busy);
    assert_eq!(error.key(), Some("sku:2"));
    assert_eq!(held_keys(&locks).await, ["sku:2"]);
}

#[tokio::test]
async fn each_takes_up_to_the_limit_of_keys_and_refuses_an_endless_iterator() {
    #[distributed_lock(key = "n:<n>", each(n in (0..).take(count)), locker = locks)]
    async fn call(locks: &Locker, count: usize) -> Result<usize, Error> {
        Ok(held_keys(locks).await.len())
    }
    let locks = locker().await;
    assert_eq!(call(&locks, 10_000).await.unwrap(), 10_000);
    for count in [10_001, usize::MAX] {
        let error = assert_fails(call(&locks, count).await, ErrorKind::Invalid);
        assert!(error.to_string().contains("too many keys"), "{error}");
    }
}

#[tokio::test]
async fn computed_keys_work_in_a_trait_method_and_in_a_macro() {
    #[async_trait::async_trait]
    trait Shop {
        async fn buy(&self, order: (BTreeSet<u8>, u8)) -> Held;
    }

    #[async_trait::async_trait]
    impl Shop for Locker {
        #[distributed_lock(key = "<n>:<sku>", with(n = count + 1), each(sku in skus), locker = self)]
        async fn buy(&self, (skus, count): (BTreeSet<u8>, u8)) -> Held {
            Ok(held_keys(self).await)
        }
    }

    macro_rules! define {
        ($key:literal, $when:expr) => {
            #[distributed_lock(key = $key, with(next = id + 1), when = $when, wait = Duration::MAX, locker = locks)]
            async fn generated(locks: &Locker, id: u8) -> Held {
                Ok(held_keys(locks).await)
            }
        };
    }
    define!("id:<next>", true);

    let locks = locker().await;
    assert_eq!(locks.buy(([4, 5].into(), 1)).await.unwrap(), ["2:4", "2:5"]);
    assert_eq!(generated(&locks, 1).await.unwrap(), ["id:2"]);
}
