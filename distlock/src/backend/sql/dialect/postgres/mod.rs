//! PostgreSQL. A session lock is an advisory lock, whose id is the first 64 bits of the key's digest.
//!
//! Each of these modules uses only those after it:
//!
//! - `table.rs` has the statements of the lease table.
//! - `doctor.rs` examines the servers for `distlock doctor`.
//! - `table_definition.rs` creates and checks the lease table.
//! - `session.rs` sets up a session for locks, and has its statements.
//! - `shared_memory.rs` limits the advisory locks to a part of the server's lock table.
//! - `pooler.rs` finds out whether a connection keeps its server session to itself.
//! - `connect/` opens a connection, and changes nothing on the server.
//! - `client.rs` sends statements on an open connection.
//! - `config/` reads libpq's parameters from the URL, the environment and libpq's files.

mod client;
mod config;
mod connect;
mod doctor;
mod pooler;
mod session;
mod shared_memory;
mod table;
mod table_definition;

use std::time::{Duration, Instant};

use self::connect::Connector;
use self::pooler::{Pooling, pooler_error};
use self::session::PostgresConnection;
use super::{Dialect, LockName, SessionIdentity};
use crate::backend::url::StoreUrl;
use crate::types::credentials::Provider;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};

pub(crate) struct Postgres {
    connector: Connector,
}

impl Postgres {
    async fn open_session(&self) -> Result<(PostgresConnection, SessionIdentity)> {
        let attempt = self.connector.start().await?;
        let opened = attempt.open_writable().await?;
        match pooler::detect(&attempt, &opened).await? {
            Pooling::None | Pooling::Session => PostgresConnection::set_up(opened.client).await,
            Pooling::Shared => Err(pooler_error()),
        }
    }
}

impl Dialect for Postgres {
    type Connection = PostgresConnection;

    const STORE: &str = "PostgreSQL";

    const HAS_SHARED_LOCKS: bool = true;

    const KEEPALIVE: Duration = Duration::from_secs(1);

    fn from_url(
        store_url: &mut StoreUrl,
        provider: Option<Provider>,
        request_timeout: Duration,
    ) -> Result<Self> {
        let connector = Connector::new(store_url, provider, request_timeout)?;
        Ok(Self { connector })
    }

    fn lock_name(mut digest: [u8; 32]) -> LockName {
        digest[8..].fill(0);
        digest
    }

    fn lock_limit_error(limit: usize) -> Error {
        shared_memory::limit_error(limit)
    }

    async fn connect(&self) -> Result<(PostgresConnection, SessionIdentity)> {
        let opened = self.open_session().await;
        opened.map_err(shared_memory::refuse_if_full)
    }

    fn extended_deadline(&self) -> Option<Instant> {
        self.connector.extended_deadline()
    }

    async fn diagnose(&self) -> Result<Vec<Diagnostic>> {
        doctor::diagnose(&self.connector, None).await
    }
}
