use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k")]
fn blocking() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k")]
struct NotAFunction;

trait Service {
    #[distributed_lock(key = "k")]
    async fn no_body(&self) -> Result<(), Error>;
}

fn main() {
    let _still_visible = (blocking(), NotAFunction);
}
