use std::pin::Pin;

use distlock::{Error, distributed_lock};

type Alias = Pin<Box<dyn Future<Output = Result<(), Error>>>>;

async fn work() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k")]
fn opaque() -> impl Future<Output = Result<(), Error>> {
    work()
}

#[distributed_lock(key = "k")]
fn alias() -> Alias {
    Box::pin(work())
}

#[distributed_lock(key = "k", or_else = |error| Box::pin(async { Err(error) }))]
fn alias_with_or_else() -> Alias {
    Box::pin(work())
}

#[distributed_lock(key = "k")]
fn in_a_result() -> Result<Alias, Error> {
    Ok(Box::pin(work()))
}

#[distributed_lock(key = "k", or_else = |_| None)]
fn in_an_option<F: IntoFuture>(future: F) -> Option<F> {
    Some(future)
}

#[distributed_lock(key = "k", or_else = |_| work())]
fn behind_another_trait() -> impl Send {
    work()
}

fn main() {}
