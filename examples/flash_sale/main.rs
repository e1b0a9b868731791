//! A flash sale on four server processes, first without the lock and then with it.
//!
//! ```sh
//! cargo run --example flash_sale
//! DISTLOCK_URL=redis://127.0.0.1:6379 cargo run --example flash_sale
//! ```
//!
//! The two handlers are in `shop.rs`. The other files start the servers and send the claims.

mod customers;
mod ledger;
mod server;
mod shop;

use std::env::{self, VarError};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use distlock::Locker;

use customers::{CLAIMS, Customers, USERS};
use ledger::{Ledger, Tally};
use server::Server;
use shop::STOCK;

const SERVERS: usize = 4;

#[tokio::main]
async fn main() -> Result<()> {
    if let Some(records) = server::assigned_records() {
        return server::serve(Ledger::new(records)).await;
    }
    let dir = tempfile::tempdir().context("cannot create a directory for the records")?;
    tokio::select! {
        outcome = compare(dir.path()) => outcome,
        // Returning, rather than dying of the signal, removes the directory.
        Ok(()) = tokio::signal::ctrl_c() => bail!("interrupted"),
    }
}

async fn compare(dir: &Path) -> Result<()> {
    let lock_url = lock_url(dir)?;
    // Check the URL first, so that a wrong one gives one error and not a thousand failed claims.
    Locker::connect(&lock_url).await?.shutdown().await;

    // This raises the open-file limit. It comes before the servers start, so that they inherit it.
    let customers = Customers::within_open_file_limit()?;
    let servers = Server::start_many(SERVERS, dir, &lock_url).await?;
    println!(
        "{SERVERS} server processes, {STOCK} coupons, one for each user. \
         {USERS} users send {CLAIMS} claims, {} at once.\n",
        customers.connections()
    );

    let ledger = Ledger::new(dir.to_owned());
    let sale = async |label: &str, route: &str, coupon_id: u64| -> Result<Tally> {
        let results = customers.send_claims(&servers, route, coupon_id).await?;
        let tally = ledger.tally(coupon_id).await?;
        println!("{label:<28} {tally} ({:.2?})", results.elapsed);
        if let Some(status) = results.failures.first() {
            println!(
                "  {} claims failed, the first with {status}",
                results.failures.len()
            );
        }
        Ok(tally)
    };
    sale("without the attribute:", shop::UNLOCKED_ROUTE, 1).await?;
    let locked = sale("with #[distributed_lock]:", shop::LOCKED_ROUTE, 2).await?;

    ensure!(
        locked.given_out == STOCK && locked.served_twice == 0,
        "the locked sale had to give out exactly {STOCK} coupons, with no user twice"
    );
    Ok(())
}

/// Chooses the store for the locks, and prints the choice.
fn lock_url(dir: &Path) -> Result<String> {
    match env::var("DISTLOCK_URL") {
        Ok(url) => {
            // Print only the scheme, since the rest may contain a password.
            let is_scheme = |text: &str| text.chars().all(|c| c.is_ascii_alphabetic() || c == '+');
            if let Some((scheme, _)) = url.split_once("://").filter(|(text, _)| is_scheme(text)) {
                println!("Locking through {scheme}://, from DISTLOCK_URL.");
            }
            Ok(url)
        }
        Err(VarError::NotPresent) => {
            println!("DISTLOCK_URL is not set: locking through file://, in a temporary directory.");
            let url = reqwest::Url::from_file_path(std::path::absolute(dir.join("locks"))?);
            Ok(url
                .ok()
                .context("the temporary directory has no file:// URL")?
                .into())
        }
        Err(VarError::NotUnicode(_)) => bail!("DISTLOCK_URL is not valid Unicode"),
    }
}
