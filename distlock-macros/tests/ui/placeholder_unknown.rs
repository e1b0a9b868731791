use distlock::{Error, distributed_lock};

#[distributed_lock(key = "coupon:<cupon_id>", lease = lease)]
async fn claim(user_id: u64, coupon_id: u64) -> Result<bool, Error> {
    Ok(lease.is_held())
}

#[distributed_lock(key = "<id>")]
async fn no_arguments() -> Result<(), Error> {
    Ok(())
}

fn main() {
    let _still_visible = claim(1, 2);
}
