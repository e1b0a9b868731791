use distlock::{Error, distributed_lock};

#[distributed_lock(key = "a")]
#[distributed_lock(key = "b", detach)]
async fn detach_below_another_lock() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", detach = true)]
async fn flag_with_a_value() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", release_on_err)]
async fn no_min_hold() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", min_hold = "1m", release_on_err, or_else = |_| false)]
async fn no_result() -> bool {
    true
}

fn main() {}
