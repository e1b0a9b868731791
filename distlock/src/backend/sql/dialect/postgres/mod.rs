//! PostgreSQL. A session lock is an advisory lock, whose id is the first 64 bits of the key's digest.
//!
//! Each of these modules uses only those after it:
//!
//! - `table.rs` has the statements of the lease table.
//! - `doctor.rs` examines the servers for `distlock doctor`.
//! - `table_definition.rs` creates and checks the lease table.
//! - `session.rs` sets up a session for locks, and has its statements.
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
use crate::types::error::Result;

pub(crate) struct Postgres {
    connector: Connector,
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

    async fn connect(&self) -> Result<(PostgresConnection, SessionIdentity)> {
        let attempt = self.connector.start().await?;
        let opened = attempt.open_writable().await?;
        match pooler::detect(&attempt, &opened).await? {
            Pooling::None | Pooling::Session => PostgresConnection::set_up(opened.client).await,
            Pooling::Shared => Err(pooler_error()),
        }
    }

    fn extended_deadline(&self) -> Option<Instant> {
        self.connector.extended_deadline()
    }

    async fn diagnose(&self) -> Result<Vec<Diagnostic>> {
        doctor::diagnose(&self.connector, None).await
    }
}
