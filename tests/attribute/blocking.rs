//! The signatures that a blocking function can have. The behaviour suite tests its lock.

use std::fmt::Display;
use std::sync::Arc;

use distlock::{Error, ErrorKind, Locker, OnLost, distributed_lock};
use distlock_test_support::assert_fails;

use crate::support::{Log, LogOnDrop};

fn locker() -> Locker {
    let builder = Locker::builder("memory://").wait(std::time::Duration::ZERO);
    builder.connect_lazy().unwrap()
}

/// Whether another thread finds `key` busy.
fn is_held(locks: &Locker, key: &str) -> bool {
    std::thread::scope(|it| it.spawn(|| locks.lock(key).blocking().is_err()).join()).unwrap()
}

struct Store {
    locks: Locker,
    items: Vec<String>,
}

impl Store {
    #[distributed_lock(key = "item:<index>", locker = self.locks)]
    fn item(&mut self, index: usize) -> anyhow::Result<&mut String> {
        assert!(is_held(&self.locks, "item:0"));
        Ok(&mut self.items[index])
    }

    #[distributed_lock(key = "all", locker = self.locks, on_lost = "finish")]
    fn into_items(self) -> Result<impl Iterator<Item = String>, Error> {
        Ok(self.items.into_iter())
    }

    #[distributed_lock(key = "<name>", locker = self.locks, or_else = |_| format!("no {name}"))]
    fn describe<T: Display>(self: &Arc<Self>, name: T) -> String {
        format!("one {name}")
    }
}

#[test]
fn methods_borrow_and_return_what_they_could_without_the_attribute() {
    let store = || Store {
        locks: locker(),
        items: vec!["a".into()],
    };
    let mut first = store();
    first.item(0).unwrap().push('b');
    assert_eq!(Vec::from_iter(first.into_items().unwrap()), ["ab"]);

    let second = Arc::new(store());
    let _held = second.locks.lock("7").blocking().unwrap();
    assert_eq!([second.describe(6), second.describe(7)], ["one 6", "no 7"]);
}

#[test]
fn an_early_return_a_question_mark_and_a_coercion_need_no_annotation() {
    #[distributed_lock(key = "<text>", locker = locks)]
    fn call(locks: &Locker, text: &str) -> anyhow::Result<Box<dyn Display>> {
        if text == "none" {
            return Ok(Box::new("nothing"));
        }
        Ok(Box::new(text.parse::<u8>()?))
    }
    let locks = locker();
    assert_eq!(call(&locks, "none").unwrap().to_string(), "nothing");
    assert_eq!(call(&locks, "07").unwrap().to_string(), "7");
    assert!(call(&locks, "x").is_err() && !is_held(&locks, "x"));
}

#[test]
fn a_type_that_is_not_a_future_is_accepted_however_it_is_written() {
    type Alias = Result<Option<u8>, Error>;

    #[distributed_lock(key = "k", locker = locks)]
    fn alias(locks: &Locker) -> Alias {
        Ok(None)
    }

    #[distributed_lock(key = "k", locker = locks, or_else = |_| 0)]
    fn opaque(locks: &Locker) -> impl Display + use<> {
        1
    }

    #[distributed_lock(key = "k", locker = locks)]
    fn generic<T: Default, E: From<Error>>(locks: &Locker) -> Result<T, E> {
        Ok(T::default())
    }

    #[distributed_lock(key = "k", locker = locks, or_else = |_| panic!("no lock"))]
    fn never(locks: &Locker) -> ! {
        std::panic::resume_unwind(Box::new(()))
    }

    let locks = locker();
    assert_eq!(alias(&locks).unwrap(), None);
    assert_eq!(opaque(&locks).to_string(), "1");
    assert_eq!(generic::<u8, Error>(&locks).unwrap(), 0);
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| never(&locks)));
    assert!(panic.is_err_and(|payload| payload.is::<()>()));
}

#[test]
fn arguments_are_dropped_in_the_usual_order_and_under_every_stacked_lock() {
    struct Probe<'a>(&'a Locker, Log);

    impl Drop for Probe<'_> {
        fn drop(&mut self) {
            assert!(is_held(self.0, "outer") && is_held(self.0, "inner"));
            self.1.push("first");
        }
    }

    #[distributed_lock(key = "outer", locker = locks, or_else = drop)]
    #[distributed_lock(key = "inner", locker = locks, or_else = drop)]
    fn call(locks: &Locker, _first: Probe<'_>, _: LogOnDrop, log: &Log) {
        log.push("body");
    }
    let (locks, log) = (locker(), Log::default());
    call(
        &locks,
        Probe(&locks, log.clone()),
        log.log_on_drop("second"),
        &log,
    );
    assert_eq!(log.take(), ["body", "second", "first"]);
    assert!(!is_held(&locks, "outer") && !is_held(&locks, "inner"));
}

#[test]
fn a_request_to_cancel_a_blocking_body_is_refused() {
    let request = locker().lock("k").on_lost(OnLost::Cancel);
    assert_fails(
        request.run_blocking(|_| panic!("the body ran")),
        ErrorKind::Invalid,
    );
}
