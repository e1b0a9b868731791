use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k:<a>", with = id)]
async fn no_parentheses(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", with())]
async fn empty(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", with(id + 1))]
async fn no_name(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k:<a>", each(a = &ids))]
async fn each_with_equals(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k:<a>", each((a, b) in &ids))]
async fn each_with_pattern(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "<a>:<b>", with(a = 1), with(b = 2))]
async fn twice(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k:<id.min(9)>")]
async fn call_with_arguments(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

fn main() {}
