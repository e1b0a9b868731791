use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k", shared, permits = 2)]
async fn shared_and_permits() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", shared = true)]
async fn shared_with_a_value() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", permits = 0)]
async fn no_permits() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", min_hold = "2m", max_hold = "1m")]
async fn holds_that_contradict() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = [])]
async fn no_keys() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = ["acct:<from>", "acct:<too>"])]
async fn wrong_second_key(from: u8, to: u8) -> Result<(), Error> {
    Ok(())
}

fn main() {}
