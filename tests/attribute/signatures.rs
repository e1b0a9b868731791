//! Every shape of signature compiles with no added annotation.

use std::cell::Cell;
use std::fmt::Display;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use distlock::{Error, distributed_lock};

use crate::support::{global, require_send};

struct Counter(u8);

impl Counter {
    #[distributed_lock(key = "counter:<start>")]
    async fn new(start: u8) -> Result<Self, Error> {
        Ok(Self(start))
    }
    #[distributed_lock(key = "counter:<self.0>")]
    async fn by_ref(&self) -> Result<&u8, Error> {
        Ok(&self.0)
    }
    #[distributed_lock(key = "counter:<self.0>")]
    async fn by_mut(&mut self) -> Result<&mut u8, Error> {
        Ok(&mut self.0)
    }
    #[distributed_lock(key = "counter:<self.0>")]
    async fn by_value(mut self) -> Result<Self, Error> {
        self.0 += 1;
        Ok(self)
    }
    #[distributed_lock(key = "counter:<self.0>")]
    async fn boxed(self: Box<Self>) -> Result<u8, Error> {
        Ok(self.0)
    }
    #[distributed_lock(key = "counter:<self.0>")]
    async fn shared(self: Arc<Self>) -> Result<u8, Error> {
        Ok(self.0)
    }
    #[distributed_lock(key = "counter:<self.0>")]
    async fn pinned(mut self: Pin<&mut Self>) -> Result<(), Error> {
        self.0 += 1;
        Ok(())
    }
}

#[tokio::test]
async fn every_receiver_works() -> Result<(), Error> {
    global().await;
    let mut counter = Counter::new(1).await?.by_value().await?;
    *counter.by_mut().await? += 1;
    Pin::new(&mut counter).pinned().await?;
    assert_eq!(counter.by_ref().await?, &4);
    assert_eq!(Box::new(counter).boxed().await?, 4);
    assert_eq!(Arc::new(Counter(5)).shared().await?, 5);
    Ok(())
}

#[tokio::test]
async fn generics_and_lifetimes_work() {
    #[distributed_lock(key = "generic:<id>:<tag>")]
    async fn pick<'a, T, const N: usize>(
        id: &T,
        tag: impl Display,
        from: &'a [T; N],
    ) -> Found<'a, T>
    where
        T: Display + PartialEq,
    {
        Ok(from.iter().find(|item| *item == id))
    }
    type Found<'a, T> = Result<Option<&'a T>, Error>;
    global().await;
    assert_eq!(pick(&2, "t", &[1, 2]).await.unwrap(), Some(&2));
}

#[tokio::test]
async fn returns_and_branches_coerce_to_the_declared_type() {
    #[distributed_lock(key = "coerce")]
    async fn f(text: &str) -> Result<Box<dyn Display>, Box<dyn std::error::Error>> {
        if text.is_empty() {
            return Ok(Box::new("empty"));
        }
        match text.parse::<u8>()? {
            0 => Ok(Box::new('z')),
            number => Ok(Box::new(number)),
        }
    }
    global().await;
    for (text, shown) in [("", "empty"), ("0", "z"), ("7", "7")] {
        assert_eq!(f(text).await.unwrap().to_string(), shown);
    }
    assert!(f("x").await.is_err());
}

#[tokio::test]
async fn the_return_type_may_hold_impl_trait() {
    #[distributed_lock(key = "opaque")]
    async fn f(end: u8) -> Result<impl Iterator<Item = impl Display>, Error> {
        Ok(0..end)
    }
    global().await;
    assert_eq!(f(3).await.unwrap().count(), 3);
}

#[tokio::test]
async fn a_send_function_stays_send_with_arguments_that_are_not_sync() {
    #[distributed_lock(key = "send")]
    async fn f<T: Copy + Send>(owned: Cell<u8>, lent: &mut Cell<u8>, t: T) -> Result<T, Error> {
        tokio::task::yield_now().await;
        lent.set(owned.get());
        Ok(t)
    }
    fn generic<T: Copy + Send>(cell: &mut Cell<u8>, t: T) -> impl Future + Send {
        f(Cell::new(3), cell, t)
    }
    global().await;
    let mut cell = Cell::new(0);
    require_send(generic(&mut cell, ())).await;
    assert_eq!(cell.get(), 3);
}

#[tokio::test]
async fn a_body_that_is_not_send_works() {
    #[distributed_lock(key = "local:<id>")]
    async fn f(id: Rc<u8>) -> Result<Rc<u8>, Error> {
        tokio::task::yield_now().await;
        Ok(id)
    }
    global().await;
    assert_eq!(*f(Rc::new(1)).await.unwrap(), 1);
}

#[tokio::test]
async fn a_one_line_or_diverging_body_causes_no_warning() {
    #[rustfmt::skip]
    #[distributed_lock(key = "short")]
    async fn short() -> Result<u8, Error> { Ok(1) }
    #[distributed_lock(key = "diverging")]
    async fn diverging() -> Result<u8, Error> {
        loop {
            if let Ok(value) = short().await {
                return Ok(value);
            }
        }
    }
    global().await;
    assert_eq!(diverging().await.unwrap(), 1);
}
