//! The stored records: a file for each coupon, with a line for each one given out.

use std::collections::HashMap;
use std::fmt;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;
use tokio::fs::{self, OpenOptions};
use tokio::io::AsyncWriteExt;

#[derive(Clone)]
pub struct Ledger {
    dir: PathBuf,
}

pub struct Tally {
    pub given_out: usize,
    /// Users who hold more than one coupon.
    pub served_twice: usize,
}

impl Ledger {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir }
    }

    /// The user who received each coupon that has been given out so far.
    pub async fn owners(&self, coupon_id: u64) -> Result<Vec<u64>> {
        let text = match fs::read_to_string(self.file(coupon_id)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text?,
        };
        Ok(text.lines().map(str::parse).collect::<Result<_, _>>()?)
    }

    pub async fn record(&self, coupon_id: u64, user_id: u64) -> Result<()> {
        // This is a single appending write, so that no record is lost even without the lock.
        let path = self.file(coupon_id);
        let mut file = OpenOptions::new()
            .create(true)
            .append(true)
            .open(path)
            .await?;
        file.write_all(format!("{user_id}\n").as_bytes()).await?;
        // Tokio writes in the background, and the next holder of the lock has to see this line.
        Ok(file.flush().await?)
    }

    pub async fn tally(&self, coupon_id: u64) -> Result<Tally> {
        let owners = self.owners(coupon_id).await?;
        let mut held = HashMap::<u64, usize>::new();
        for &user_id in &owners {
            *held.entry(user_id).or_default() += 1;
        }
        Ok(Tally {
            given_out: owners.len(),
            served_twice: held.values().filter(|&&coupons| coupons > 1).count(),
        })
    }

    fn file(&self, coupon_id: u64) -> PathBuf {
        self.dir.join(format!("coupon-{coupon_id}"))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            given_out,
            served_twice,
        } = self;
        write!(
            f,
            "{given_out} coupons given out, {served_twice} users served twice"
        )
    }
}
