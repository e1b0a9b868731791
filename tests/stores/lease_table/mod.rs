//! The lease table on PostgreSQL and MySQL.

mod cleanup;
mod creation;
mod doctor;
mod faults;
mod late_statements;
mod queue;
mod runtimes;
mod settings;

use distlock_test_support::{LeaseTable, Proxy, Store, wait_until_empty, with_option};

fn shared_table(store: Store) -> LeaseTable {
    LeaseTable::on(store.shared())
}

/// A proxy in front of the table, and a URL through it. TLS is off, so that the proxy can find a
/// statement by its text.
fn proxy_for(table: &LeaseTable) -> (Proxy, String) {
    let proxy = Proxy::start(table.address());
    let no_tls = match table.is_postgres() {
        true => "sslmode=disable",
        false => "ssl-mode=DISABLED",
    };
    let url = with_option(&table.url_via(proxy.address()), no_tls);
    (proxy, url)
}

async fn wait_for_no_row(table: &LeaseTable) {
    wait_until_empty(|| table.logs()).await;
}

/// The SQL in the manual that follows the line `-- <title>`, up to the next empty line or fence.
fn sql_in_manual(title: &str) -> &'static str {
    let manual = include_str!("../../../docs/lease-table.md");
    let (_, rest) = manual.split_once(&format!("-- {title}\n")).unwrap();
    let end = ["\n\n", "\n```"].map(|end| rest.find(end).unwrap_or(rest.len()));
    &rest[..end[0].min(end[1])]
}
