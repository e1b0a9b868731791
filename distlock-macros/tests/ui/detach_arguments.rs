use std::borrow::Cow;
use std::rc::Rc;

use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k:<name>", detach)]
async fn reference(id: u8, name: &str) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k:<name>", detach)]
async fn lifetime(name: Cow<'_, str>) -> Result<(), Error> {
    Ok(())
}

struct Shop;

impl Shop {
    #[distributed_lock(key = "k", detach)]
    async fn receiver(&self) -> Result<(), Error> {
        Ok(())
    }
}

#[distributed_lock(key = "k:<name>", detach)]
async fn not_send(name: Rc<str>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k:<name>", detach)]
async fn not_static(name: impl std::fmt::Display + Send) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", detach, or_else = |_| name)]
async fn used_by_or_else(name: String) -> String {
    name
}

fn main() {}
