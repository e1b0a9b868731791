//! MySQL, MariaDB and PostgreSQL, whose locks belong to a session and end with it.
//!
//! One common session holds any number of locks and never blocks, so holding and releasing need no
//! free connection. A waiter borrows a session of its own to block on, and spins if there is none.

mod dialect;
mod handle;
mod pool;
mod session;

#[cfg(feature = "mysql")]
pub(super) use self::dialect::mysql::MySql;
#[cfg(feature = "postgres")]
pub(super) use self::dialect::postgres::Postgres;

use std::sync::Arc;
use std::time::Duration;

use self::dialect::{Dialect, Lock};
use self::handle::SessionTicket;
use self::pool::Pool;
use super::url::StoreUrl;
use super::{Backend, BackendFuture, Capabilities, LockHandle, digest};
use crate::types::error::{Error, Result};
use crate::types::options::{LockOptions, Mode};
use crate::types::status::Status;

const DEFAULT_CONNECTIONS: usize = 10;

pub(super) fn open<D: Dialect>(
    mut store_url: StoreUrl,
    prefix: String,
    timeout: Duration,
) -> Result<Box<dyn Backend>> {
    let connections = match store_url.take("connections").map(|count| count.parse()) {
        None => DEFAULT_CONNECTIONS,
        Some(Ok(count @ pool::COMMON..)) => count,
        Some(_) => {
            let least = pool::COMMON;
            return Err(Error::config(format!(
                "URL option connections must be a number, at least {least}"
            )));
        }
    };
    let dialect = D::of(&mut store_url)?;
    store_url.finish()?;
    let pool = Arc::new(Pool::new(dialect, connections, timeout)?);
    Ok(Box::new(Sql { pool, prefix }))
}

struct Sql<D> {
    pool: Arc<Pool<D>>,
    prefix: String,
}

impl<D: Dialect> Sql<D> {
    fn lock(&self, key: &str, mode: Mode) -> Lock {
        Lock {
            name: D::name(digest(&self.prefix, key)),
            shared: mode == Mode::Shared,
        }
    }
}

// `list` is not supported, because the server knows only the digests of the keys. Neither is
// `force_release`: ending the holder's session would take its other locks too, without warning.
impl<D: Dialect> Backend for Sql<D> {
    fn name(&self) -> &'static str {
        D::STORE
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::server(true)
    }

    fn ping(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.pool.on_common(|session| session.ping()))
    }

    fn supports(&self, options: &LockOptions) -> Result<()> {
        let option = match options.mode {
            Mode::Permits(_) => "permits",
            Mode::Shared if !D::HAS_SHARED => "shared",
            // It must outlast the process, which nothing in a session does.
            _ if !options.min_hold.is_zero() => "min_hold",
            _ => return Ok(()),
        };
        Err(Error::unsupported(option, D::STORE))
    }

    fn handle(&self, key: &Arc<str>, options: &LockOptions) -> Arc<dyn LockHandle> {
        let lock = self.lock(key, options.mode);
        Arc::new(SessionTicket::new(self.pool.clone(), lock, options.ttl))
    }

    fn status<'a>(&'a self, key: &'a str) -> BackendFuture<'a, Option<Status>> {
        Box::pin(async move {
            let name = self.lock(key, Mode::Exclusive).name;
            let seen = self.pool.on_common(|session| session.inspect(name)).await?;
            Ok(seen.map(|seen| Status {
                key: key.to_owned(),
                holder: seen.holder,
                held_for: None,
                time_left: None,
                waiters: self.pool.count_others(&seen.waiters),
            }))
        })
    }
}
