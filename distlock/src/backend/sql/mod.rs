//! MySQL, MariaDB and PostgreSQL. A URL with `table=` keeps its locks in a table, which `table/`
//! describes. Any other URL uses the locks that those servers offer to a session.
//!
//! A session is one connection, and the server frees its locks when it ends. A lock has no expiry
//! of its own, so the lease comes from the session's idle timeout: the server ends a session that
//! has sent nothing for the `ttl` of its locks.
//!
//! One *multiplexed* session holds thousands of locks and never blocks on the server, so holding
//! and releasing a lock never need a free connection. A waiter takes a *dedicated* session, and
//! blocks on it in the server's wait queue. If none is free, the waiter polls instead.
//!
//! Each of these modules uses only those after it:
//!
//! - `table/` uses only `dialect/`. The next three are for session locks.
//! - `handle.rs` acquires, renews and releases one key.
//! - `pool.rs` opens the sessions and limits their number.
//! - `session/` runs one connection, and knows which locks it holds.
//! - `dialect/` has the statements and the URL options of each server.

mod dialect;
mod handle;
mod pool;
mod session;
mod table;

use std::sync::Arc;
use std::time::Duration;

use self::dialect::table::TableDialect;
use self::dialect::{Dialect, ServerLock};
use self::handle::SqlHandle;
use self::pool::{MAX_MULTIPLEXED, Pool};
use super::url::StoreUrl;
use super::{Backend, BackendFuture, Capabilities, LockHandle, digest};
use crate::types::credentials::Provider;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Status;

/// The default of the URL option `connections`.
const DEFAULT_CONNECTIONS: usize = 10;

const USE_A_TABLE: &str = "it needs the locks to be in a table, with the URL option table=name";

#[cfg(feature = "mysql")]
pub(super) fn open_mysql(
    store_url: StoreUrl,
    prefix: String,
    provider: Option<Provider>,
    request_timeout: Duration,
) -> Result<Box<dyn Backend>> {
    open::<dialect::MySql>(store_url, prefix, provider, request_timeout)
}

#[cfg(feature = "postgres")]
pub(super) fn open_postgres(
    store_url: StoreUrl,
    prefix: String,
    provider: Option<Provider>,
    request_timeout: Duration,
) -> Result<Box<dyn Backend>> {
    open::<dialect::Postgres>(store_url, prefix, provider, request_timeout)
}

fn open<D: TableDialect>(
    mut store_url: StoreUrl,
    prefix: String,
    provider: Option<Provider>,
    request_timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let connections = match store_url.take("connections").map(|count| count.parse()) {
        None => DEFAULT_CONNECTIONS,
        Some(Ok(count @ MAX_MULTIPLEXED..)) => count,
        Some(_) => {
            return Err(Error::config(format!(
                "URL option connections must be a number, at least {MAX_MULTIPLEXED}"
            )));
        }
    };
    let table = store_url.take("table");
    let dialect = D::from_url(&mut store_url, provider, request_timeout)?;
    store_url.finish()?;
    if let Some(name) = table {
        return table::open(dialect, &name, prefix, connections, request_timeout);
    }
    let pool = Arc::new(Pool::new(dialect, connections, request_timeout)?);
    Ok(Box::new(SqlBackend { pool, prefix }))
}

struct SqlBackend<D> {
    pool: Arc<Pool<D>>,
    prefix: String,
}

impl<D: Dialect> SqlBackend<D> {
    fn server_lock(&self, key: &str, mode: Mode) -> ServerLock {
        ServerLock {
            name: D::lock_name(digest(&self.prefix, key)),
            is_shared: mode == Mode::Shared,
        }
    }
}

// `list` is not supported, because the server knows only the digests of the keys. Neither is
// `force_release`: ending the holder's session would take its other locks too, without warning.
impl<D: Dialect> Backend for SqlBackend<D> {
    fn name(&self) -> &'static str {
        D::STORE
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::server(true)
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.pool.on_multiplexed(|session| session.ping()))
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        let option = match options.mode {
            Mode::Permits(_) => "permits",
            Mode::Shared if !D::HAS_SHARED_LOCKS => "shared",
            // `min_hold` must outlast the process, but a session's locks end with it.
            _ if !options.min_hold.is_zero() => "min_hold",
            _ => return Ok(()),
        };
        Err(Error::unsupported(option, D::STORE).with_note(USE_A_TABLE))
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let lock = self.server_lock(key, options.mode);
        Arc::new(SqlHandle::new(self.pool.clone(), lock, options.ttl))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let name = self.server_lock(key, Mode::Exclusive).name;
            let info = self.pool.on_multiplexed(|session| session.inspect(name));
            Ok(info.await?.map(|info| Status {
                key: key.to_owned(),
                holder: info.holders.first().cloned(),
                holders: info.holders,
                is_released: false,
                held_for: None,
                time_left: None,
                waiters: self.pool.count_other_waiters(&info.waiters),
            }))
        })
    }

    fn diagnose(&self) -> BackendFuture<'_, Vec<Diagnostic>> {
        Box::pin(self.pool.diagnose())
    }
}
