//! Arguments behave as they do without the attribute.

use distlock::{Error, Locker, distributed_lock};

use crate::support::{Log, LogOnDrop, global, locker};

/// Defines one function twice, without and with the attribute.
macro_rules! plain_and_locked {
    ($plain:ident, $locked:ident, $options:tt, $parameters:tt $body:block) => {
        async fn $plain $parameters -> Result<(), Error> $body
        #[distributed_lock $options]
        async fn $locked $parameters -> Result<(), Error> $body
    };
}

struct Pair {
    left: LogOnDrop,
    _right: LogOnDrop,
}

impl Pair {
    #[distributed_lock(key = "pair", locker = locks)]
    async fn consume(self, _other: LogOnDrop, locks: &Locker) -> Result<&'static str, Error> {
        Ok(self.left.name)
    }
}

fn pair(log: &Log) -> Pair {
    Pair {
        left: log.log_on_drop("left"),
        _right: log.log_on_drop("right"),
    }
}

#[tokio::test]
async fn arguments_drop_in_the_usual_order() {
    plain_and_locked!(plain, locked, (key = "order:<used.name>:<left.name>"), (
        _unused: LogOnDrop,
        _: LogOnDrop,
        (_, _second): (LogOnDrop, LogOnDrop),
        Pair { left, .. }: Pair,
        maybe_moved: LogOnDrop,
        used: LogOnDrop,
        log: &Log,
    ) {
        let _local = log.log_on_drop("local");
        if used.name == left.name {
            drop(maybe_moved);
        }
        log.push("end of body");
        Ok(())
    });
    global().await;
    let log = Log::default();
    let n = |name| log.log_on_drop(name);

    plain(
        n("a"),
        n("b"),
        (n("c"), n("d")),
        pair(&log),
        n("e"),
        n("f"),
        &log,
    )
    .await
    .unwrap();
    let expected = log.take();
    locked(
        n("a"),
        n("b"),
        (n("c"), n("d")),
        pair(&log),
        n("e"),
        n("f"),
        &log,
    )
    .await
    .unwrap();
    assert_eq!(log.take(), expected);
    assert_eq!(expected.len(), 10);
}

#[tokio::test]
async fn a_future_that_is_never_polled_owns_its_arguments() {
    plain_and_locked!(plain, locked, (key = "unpolled"), (_a: LogOnDrop, _: LogOnDrop) { Ok(()) });
    let log = Log::default();

    drop(plain(log.log_on_drop("a"), log.log_on_drop("b")));
    let expected = log.take();
    assert_eq!(expected.len(), 2);
    let future = locked(log.log_on_drop("a"), log.log_on_drop("b"));
    assert!(log.take().is_empty());
    drop(future);
    assert_eq!(log.take(), expected);
}

#[tokio::test]
async fn an_owned_receiver_drops_last_and_whole() {
    let log = Log::default();
    pair(&log)
        .consume(log.log_on_drop("other"), &locker().await)
        .await
        .unwrap();
    assert_eq!(log.take(), ["other", "left", "right"]);
}

#[tokio::test]
async fn mutable_and_reference_bindings_work() {
    #[distributed_lock(key = "mut:<count>:<a>:<b>:<c>", lease = lease)]
    async fn bump(
        mut count: u32,
        (mut a, ref mut b): (u32, u32),
        &c: &u32,
        out: &mut Vec<u32>,
    ) -> Result<String, Error> {
        count += 1;
        a += 1;
        *b += 1;
        out.extend([count, a, *b, c]);
        Ok(lease.key().to_owned())
    }
    global().await;
    let mut out = Vec::new();
    assert_eq!(bump(1, (2, 3), &9, &mut out).await.unwrap(), "mut:1:2:3:9");
    assert_eq!(out, [2, 3, 4, 9]);
}

#[tokio::test]
async fn attributes_on_parameters_and_inside_the_body_apply() {
    #[distributed_lock(key = "attributes")]
    async fn f(
        #[cfg(any())] absent: String,
        #[cfg(any())] (gone, _): (String, String),
        #[allow(unused_variables)] allowed: String,
        #[expect(unused_variables)] expected: String,
    ) -> Result<u8, Error> {
        #![allow(non_snake_case)]
        //! Inner documentation.
        let Loud = 1;
        Ok(Loud + 1)
    }
    global().await;
    assert_eq!(f(String::new(), String::new()).await.unwrap(), 2);
}

#[tokio::test]
async fn generated_names_do_not_collide_with_the_users() {
    #[distributed_lock(key = "names:<key>", or_else = |_| format!("{error}{request}"))]
    async fn f(key: u8, request: u8, error: u8, locker: u8, value: u8, lease: u8) -> String {
        format!("{key}{request}{error}{locker}{value}{lease}")
    }
    global().await;
    assert_eq!(f(1, 2, 3, 4, 5, 6).await, "123456");
}

#[tokio::test]
async fn a_macro_can_supply_the_options_and_the_parameters() {
    macro_rules! define {
        ($key:literal, $ttl:expr, $lease:ident, $given:pat, $ty:ty, $body:expr) => {
            #[distributed_lock(key = $key, ttl = $ttl, lease = $lease)]
            async fn f(own: String, $given: $ty) -> Result<String, Error> {
                Ok($body)
            }
        };
    }
    define!(
        "macro:<own>:<id>",
        "1s",
        lease,
        id,
        u8,
        format!("{} {id}", lease.key())
    );
    global().await;
    assert_eq!(f("a".into(), 2).await.unwrap(), "macro:a:2 2");
}
