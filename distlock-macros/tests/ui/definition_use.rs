use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k", with(a = id))]
async fn unused_with(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", each(a in &ids))]
async fn unused_each(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k:<a>", with(a = id), each(a in &ids))]
async fn same_name(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "<a>:<b>", each(a in &ids, b in &ids))]
async fn two_of_each(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k:<shopp>", with(shop = id))]
async fn misspelt(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

fn main() {}
