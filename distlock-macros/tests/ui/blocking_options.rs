use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k", detach)]
fn detached() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", on_lost = "cancel")]
fn cancelled() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k")]
fn no_result() -> u8 {
    1
}

fn main() {}
