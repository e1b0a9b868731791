use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k", ttl = "soon")]
async fn nonsense() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", ttl = "0s")]
async fn zero() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", max_hold = "9ms")]
async fn short() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", wait = "366days")]
async fn long() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", ttl = "forever")]
async fn endless() -> Result<(), Error> {
    Ok(())
}

fn main() {}
