use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k")]
async fn count() -> Result<u8, Error> {
    let count: u8 = "one";
    Ok(count)
}

fn main() {}
