use distlock::{Error, distributed_lock};

#[distributed_lock(ttl = "1s")]
async fn missing() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "")]
async fn empty() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock("k")]
async fn unnamed() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = name)]
async fn computed(name: &str) -> Result<(), Error> {
    Ok(())
}

fn main() {}
