use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k", on_lost = "ignore")]
async fn on_lost() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", lease = "lease")]
async fn lease() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", locker = "self.locks")]
async fn locker() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", crate = "distlock")]
async fn krate() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", lease = id)]
async fn lease_hides_argument(id: u8) -> Result<(), Error> {
    Ok(())
}

fn main() {}
