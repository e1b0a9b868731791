use distlock::{Error, distributed_lock};

#[distributed_lock(key = "a:<id")]
async fn unclosed(id: u8) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "a:id>")]
async fn unopened(id: u8) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "a:<>")]
async fn empty() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "<a><b>")]
async fn touching(a: u8, b: u8) -> Result<(), Error> {
    Ok(())
}

fn main() {}
