//! Rendering a template into a key.

use std::cell::Cell;
use std::fmt::{self, Display};

use distlock::{Error, ErrorKind, distributed_lock};

use crate::support::{global, require_send};

#[tokio::test]
async fn placeholders_reach_fields_indexes_and_raw_names() {
    struct Order {
        r#type: &'static str,
        lines: ((u8, u8), u8),
    }
    #[distributed_lock(key = "<order.type>:<order.lines.0.1>:<fn>:<r#fn>", lease = lease)]
    async fn f(order: Order, r#fn: String) -> Result<String, Error> {
        Ok(lease.key().to_owned())
    }
    global().await;
    let order = Order {
        r#type: "gift",
        lines: ((1, 2), 3),
    };
    assert_eq!(f(order, "x".into()).await.unwrap(), "gift:2:x:x");
}

#[tokio::test]
async fn text_and_values_go_in_unchanged() {
    #[distributed_lock(key = "<<{<id>}>>{}%\"é", lease = lease)]
    async fn f(id: &str) -> Result<String, Error> {
        Ok(lease.key().to_owned())
    }
    global().await;
    assert_eq!(f("<a>:{b}\n").await.unwrap(), "<{<a>:{b}\n}>{}%\"é");
}

#[tokio::test]
async fn a_value_is_rendered_once_and_need_not_be_clone_or_sync() {
    struct Counted(Cell<u8>);
    impl Display for Counted {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            self.0.set(self.0.get() + 1);
            f.write_str("counted")
        }
    }
    #[distributed_lock(key = "<value>")]
    async fn f(value: Counted) -> Result<Counted, Error> {
        tokio::task::yield_now().await;
        Ok(value)
    }
    global().await;
    assert_eq!(
        require_send(f(Counted(Cell::new(0))))
            .await
            .unwrap()
            .0
            .get(),
        1
    );
}

#[tokio::test]
async fn a_key_that_renders_empty_oversized_or_not_at_all_is_invalid() {
    struct Failing;
    impl Display for Failing {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("half").and(Err(fmt::Error))
        }
    }
    #[distributed_lock(key = "<value>")]
    async fn f(value: &dyn Display) -> Result<(), Error> {
        Ok(())
    }
    global().await;
    for value in [&"" as &dyn Display, &"x".repeat(4097), &Failing] {
        assert_eq!(f(value).await.unwrap_err().kind(), ErrorKind::Invalid);
    }
}
