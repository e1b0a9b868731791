use distlock::{Error, distributed_lock};

struct Order {
    id: u64,
}

#[distributed_lock(key = "order:<order>")]
async fn no_display(order: Order) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "order:<order.number>")]
async fn no_field(order: Order) -> Result<(), Error> {
    Ok(())
}

fn main() {}
