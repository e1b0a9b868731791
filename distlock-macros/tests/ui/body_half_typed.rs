use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k:<name>")]
async fn typing(name: String) -> Result<usize, Error> {
    let _length = name.;
    Ok(1)
}

fn main() {
    let _still_visible = typing(String::new());
}
