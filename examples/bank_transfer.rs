//! Several keys: transfers in opposite directions neither deadlock nor lose money.
//!
//! `cargo run --example bank_transfer`, with `DISTLOCK_URL` set to use a real store.

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use distlock::{Locker, distributed_lock};
use futures_util::future::try_join_all;

/// Stands for a database.
static BALANCES: [AtomicI64; 3] = [const { AtomicI64::new(100) }; 3];

#[distributed_lock(key = ["acct:<from>", "acct:<to>"], wait = "30s")]
async fn transfer(from: usize, to: usize, amount: i64) -> anyhow::Result<()> {
    for (account, change) in [(from, -amount), (to, amount)] {
        let balance = BALANCES[account].load(SeqCst);
        tokio::task::yield_now().await;
        BALANCES[account].store(balance + change, SeqCst);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::var("DISTLOCK_URL").unwrap_or_else(|_| "memory://".into());
    distlock::set_global(Locker::connect(url).await?)?;

    try_join_all((0..90).map(|n| transfer(n % 3, n / 3 % 3, n as i64 % 7))).await?;
    let total: i64 = BALANCES.iter().map(|balance| balance.load(SeqCst)).sum();
    println!("after 90 transfers the accounts hold {total} of 300");
    Ok(())
}
