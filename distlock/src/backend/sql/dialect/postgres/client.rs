//! Sends statements on an open connection, and translates the driver's errors.

use tokio::task::JoinHandle;
use tokio_postgres::{SimpleQueryMessage, SimpleQueryRow};

use crate::types::error::{Error, ErrorKind, Result};

type DriverError = tokio_postgres::Error;

/// A connection that has logged in. Dropping it closes the socket.
pub(super) struct Client {
    driver: tokio_postgres::Client,
    /// The driver's task, which owns the socket and ends when the connection closes.
    socket: JoinHandle<Result<(), DriverError>>,
}

impl Drop for Client {
    fn drop(&mut self) {
        self.socket.abort();
    }
}

impl Client {
    pub(super) fn new(
        driver: tokio_postgres::Client,
        socket: impl Future<Output = Result<(), DriverError>> + Send + 'static,
    ) -> Self {
        let socket = tokio::spawn(socket);
        Self { driver, socket }
    }

    /// Like [`query`](Self::query), for a caller that needs the counts of changed rows or the SQLSTATE.
    pub(super) async fn simple_query(
        &self,
        statements: &str,
    ) -> Result<Vec<SimpleQueryMessage>, DriverError> {
        self.driver.simple_query(statements).await
    }

    pub(super) async fn query(&self, statement: &str) -> Result<Vec<SimpleQueryRow>> {
        let messages = self.simple_query(statement).await.map_err(store_error)?;
        let rows = messages.into_iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some(row),
            _ => None,
        });
        Ok(rows.collect())
    }

    /// Runs a statement that always gives one row.
    pub(super) async fn query_one(&self, statement: &str) -> Result<SimpleQueryRow> {
        let row = self.query(statement).await?.pop();
        row.ok_or_else(|| Error::unavailable("PostgreSQL: a reply lacks its row"))
    }

    pub(super) fn is_closed(&self) -> bool {
        self.driver.is_closed()
    }

    /// Resolves when the connection has closed.
    pub(super) async fn closed(&mut self) {
        let _ = (&mut self.socket).await;
    }
}

/// Returns an empty text for a column that is missing or `NULL`.
pub(super) fn text_at(row: &SimpleQueryRow, index: usize) -> &str {
    row.try_get(index).ok().flatten().unwrap_or_default()
}

/// Returns 0 for a column that is missing, `NULL` or not a number.
pub(super) fn number_at(row: &SimpleQueryRow, index: usize) -> u64 {
    text_at(row, index).parse().unwrap_or(0)
}

/// Reports a driver's error as `Config` if a retry cannot help, and as `Unavailable` otherwise.
pub(super) fn store_error(error: DriverError) -> Error {
    // These SQLSTATE classes cover a failed login, an unknown database or schema, a missing
    // privilege and a setting that this version of the server lacks.
    let class = error.code().and_then(|state| state.code().get(..2));
    let kind = match class {
        Some("28" | "3D" | "3F" | "42") => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    // The driver's text is only a heading, such as "db error". The details are in its source.
    let message = format!("PostgreSQL: {error}");
    match error.into_source() {
        Some(cause) => Error::new(kind, message).with_source(std::io::Error::other(cause)),
        None => Error::new(kind, message),
    }
}
