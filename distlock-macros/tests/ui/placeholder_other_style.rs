use distlock::{Error, distributed_lock};

#[distributed_lock(key = "coupon:{id}")]
async fn braces(id: u8) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "coupon:#id")]
async fn hash(id: u8) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "coupon:{<id>}")]
async fn hash_tag_is_fine(id: u8) -> Result<(), Error> {
    Ok(())
}

fn main() {}
