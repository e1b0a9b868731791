use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k")]
const fn constant() -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k")]
struct NotAFunction;

trait Service {
    #[distributed_lock(key = "k")]
    async fn no_body(&self) -> Result<(), Error>;
}

fn main() {
    let _still_visible = (constant(), NotAFunction);
}
