use distlock::distributed_lock;

struct AppError;

#[distributed_lock(key = "k")]
async fn nothing() {}

#[distributed_lock(key = "k")]
async fn number() -> u8 {
    1
}

#[distributed_lock(key = "k")]
async fn other_error() -> Result<u8, AppError> {
    Ok(1)
}

fn main() {}
