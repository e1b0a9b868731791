//! The fencing example of docs/guarantees.md, with its table on PostgreSQL.

use anyhow::Context;
use distlock::{Locker, distributed_lock};
use distlock_test_support::{Space, Store, eventually, soon};
use tempfile::TempDir;
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::task::JoinHandle;
use tokio_postgres::{Client, NoTls};

use crate::fixture::connect;

#[distributed_lock(key = "stock:<sku>", locker = locker, lease = lease)]
async fn restock(
    locker: &Locker,
    db: &Client,
    sku: &str,
    mut deliveries: Receiver<i64>,
) -> anyhow::Result<()> {
    // Ask once. The column is `fence bigint NOT NULL DEFAULT 0`.
    let fence = lease.fence().await? as i64;
    // The read stores the number, so no earlier holder can write after it.
    let read = "UPDATE stock SET fence = $2 WHERE sku = $1 AND fence <= $2 RETURNING count";
    let row = db.query_opt(read, &[&sku, &fence]).await?;
    let mut count: i64 = row.context("no such row, or a later holder has it")?.get(0);
    while let Some(delivered) = deliveries.recv().await {
        count += delivered;
        // Each write is accepted until a later holder reads.
        let write = "UPDATE stock SET count = $3 WHERE sku = $1 AND fence = $2";
        let rows = db.execute(write, &[&sku, &fence, &count]).await?;
        anyhow::ensure!(rows == 1, "a later holder has the row");
    }
    Ok(())
}

#[test]
fn the_manual_shows_this_function() {
    let source = include_str!("fencing_pattern.rs");
    let function = &source[source.find("#[distributed_lock").unwrap()..];
    let function = &function[..function.find("\n}\n").unwrap()];
    assert!(include_str!("../../docs/guarantees.md").contains(function));
}

/// The table, and a directory for the locks. They are file locks because the holder of one notices
/// a `force_release` only at its next renewal, so it goes on running as a stale holder would.
struct Shop {
    space: Space,
    locks: TempDir,
}

struct Holder {
    deliveries: Sender<i64>,
    call: JoinHandle<anyhow::Result<()>>,
}

impl Shop {
    fn open() -> Self {
        let space = Store::Postgres.shared();
        space.sql(
            "CREATE TABLE stock (sku text, count bigint, fence bigint NOT NULL DEFAULT 0); \
             INSERT INTO stock VALUES ('tea', 100); GRANT ALL ON stock TO PUBLIC",
        );
        let locks = tempfile::tempdir().unwrap();
        Self { space, locks }
    }

    async fn locker(&self) -> Locker {
        connect(&format!("file://{}", self.locks.path().display())).await
    }

    fn stored(&self, column: &str) -> i64 {
        let rows = self.space.sql(&format!("SELECT {column} FROM stock"));
        rows[0].parse().unwrap()
    }

    async fn start(&self) -> Holder {
        let locker = self.locker().await;
        let connected = tokio_postgres::connect(&self.space.url(), NoTls).await;
        let (db, connection) = connected.unwrap();
        tokio::spawn(connection);
        let (deliveries, receiver) = channel(8);
        let call = tokio::spawn(async move { restock(&locker, &db, "tea", receiver).await });
        Holder { deliveries, call }
    }

    async fn start_and_read(&self) -> Holder {
        let before = self.stored("fence");
        let holder = self.start().await;
        eventually("it has read", async || self.stored("fence") > before).await;
        holder
    }
}

impl Holder {
    async fn deliver(self, amounts: &[i64]) -> anyhow::Result<()> {
        for &amount in amounts {
            // The send fails if the call has already ended with an error, which is returned below.
            let _ = self.deliveries.send(amount).await;
        }
        drop(self.deliveries);
        soon("the call ends", self.call).await.unwrap()
    }
}

#[tokio::test]
async fn a_holders_second_write_is_accepted() {
    let shop = Shop::open();
    shop.start().await.deliver(&[1, 20]).await.unwrap();
    assert_eq!(shop.stored("count"), 121);
}

/// With a check only at the write, both writes would be accepted and the first would be lost.
#[tokio::test]
async fn an_overtaken_holder_cannot_write_between_its_successors_read_and_write() {
    let shop = Shop::open();
    let overtaken = shop.start_and_read().await;
    let forced = shop.locker().await.force_release("stock:tea").await;
    assert!(forced.unwrap().is_some());
    let successor = shop.start_and_read().await;

    let error = overtaken.deliver(&[1]).await.unwrap_err();
    assert_eq!(error.to_string(), "a later holder has the row");
    successor.deliver(&[20]).await.unwrap();
    assert_eq!(shop.stored("count"), 120);
}

#[tokio::test]
async fn an_overtaken_holder_cannot_read_after_its_successor() {
    let shop = Shop::open();
    shop.space
        .sql(&format!("UPDATE stock SET fence = {}", i64::MAX));
    let error = shop.start().await.deliver(&[1]).await.unwrap_err();
    assert!(error.to_string().starts_with("no such row"), "{error}");
    assert_eq!(shop.stored("count"), 100);
    assert_eq!(shop.stored("fence"), i64::MAX);
}
