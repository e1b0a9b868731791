use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k")]
fn next(stock: u8) -> std::pin::Pin<Box<dyn Future<Output = Result<u8, Error>>>> {
    let left = stock - 1;
    Box::pin(async move { Ok(left) })
}

fn main() {}
