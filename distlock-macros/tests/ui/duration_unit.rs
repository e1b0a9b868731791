use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k", ttl = 30)]
async fn number() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", wait = "5")]
async fn text() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", ttl = 30s)]
async fn unquoted() -> Result<(), Error> {
    Ok(())
}

fn main() {}
