//! MySQL and MariaDB. Each of these modules uses only those after it:
//!
//! - `table.rs` has the statements of the lease table.
//! - `doctor.rs` reports what matters to locks on a server.
//! - `table_definition.rs` creates and checks the lease table.
//! - `named_locks.rs` has the statements that hold session locks.
//! - `variables.rs` reads the values of server variables.
//! - `options/` reads the URL.
//! - `protocol/` connects, logs in and runs statements.

mod doctor;
mod named_locks;
mod options;
mod protocol;
mod table;
mod table_definition;
mod variables;

use std::time::Duration;

use self::named_locks::{MySqlConnection, NAME_BYTES};
use self::protocol::{Client, Handshake, Settings};
use super::table::Table;
use super::{Dialect, LockName, SessionIdentity, USE_A_TABLE_FOR_MORE};
use crate::backend::login::Login;
use crate::backend::timeout::with_timeout;
use crate::backend::url::StoreUrl;
use crate::types::credentials::Provider;
use crate::types::diagnostic::Diagnostic;
use crate::types::error::{Error, Result};

pub(crate) struct MySql {
    settings: Settings,
    login: Login,
    request_timeout: Duration,
}

impl MySql {
    async fn open_client(&self) -> Result<Client> {
        let credentials = self.login.credentials().await?;
        let handshake = Handshake::start(&self.settings).await?;
        let logged_in = handshake.log_in(&credentials).await;
        let client = logged_in.map_err(|error| self.login.refused(error))?;
        self.login.accepted();
        Ok(client)
    }

    /// Without a `table`, the locks are session locks.
    async fn diagnose_locks_in(&self, table: Option<&Table>) -> Result<Vec<Diagnostic>> {
        let timeout = self.request_timeout;
        let mut client = with_timeout(timeout, Self::STORE, self.open_client()).await?;
        let checks = doctor::diagnose(&mut client, &self.settings.tls, table);
        with_timeout(timeout, Self::STORE, checks).await
    }
}

impl Dialect for MySql {
    type Connection = MySqlConnection;

    const STORE: &str = "MySQL";

    const HAS_SHARED_LOCKS: bool = false;

    /// This is short because only a statement can find out that the server has become a replica.
    const KEEPALIVE: Duration = Duration::from_millis(100);

    fn from_url(
        store_url: &mut StoreUrl,
        provider: Option<Provider>,
        request_timeout: Duration,
    ) -> Result<Self> {
        let (settings, login) = options::from_url(store_url, provider, request_timeout)?;
        Ok(Self {
            settings,
            login,
            request_timeout,
        })
    }

    fn lock_name(mut digest: [u8; 32]) -> LockName {
        digest[NAME_BYTES..].fill(0);
        digest
    }

    fn lock_limit_error(limit: usize) -> Error {
        let message = format!("a Locker may hold at most {limit} session locks on MySQL");
        Error::config(message).with_note(USE_A_TABLE_FOR_MORE)
    }

    async fn connect(&self) -> Result<(MySqlConnection, SessionIdentity)> {
        MySqlConnection::start(self.open_client().await?).await
    }

    async fn diagnose(&self) -> Result<Vec<Diagnostic>> {
        self.diagnose_locks_in(None).await
    }
}
