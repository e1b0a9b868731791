use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k", tll = "1s")]
async fn misspelt() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", timeout = "1s")]
async fn unknown() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", wait = "1s", wait = "2s")]
async fn repeated() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", ttl)]
async fn no_value() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k" ttl = "1s")]
async fn no_comma() -> Result<(), Error> {
    Ok(())
}

fn main() {}
