use distlock::{Error, distributed_lock};

#[distributed_lock(key = "k:<a>", with(a = ids.first()))]
async fn no_display(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k:<ids.size()>")]
async fn no_method(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k:<a>", each(a in id))]
async fn not_a_list(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", when = id)]
async fn when_not_bool(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "k", when = "id > 0")]
async fn when_in_quotes(id: u64, ids: Vec<u64>) -> Result<(), Error> {
    Ok(())
}

fn main() {}
