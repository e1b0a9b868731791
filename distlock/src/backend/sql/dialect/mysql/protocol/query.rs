//! Runs text queries on a connection that has logged in.
//!
//! A reply that is taken for that of a later statement could grant a lock that is not held. So once a
//! query has been cancelled, or its reply could not be read to its end, every later query fails. The
//! socket stays open until the client is dropped, because closing it frees the session's locks.

use futures_util::FutureExt;
use mysql_common::Value;
use mysql_common::constants::{CapabilityFlags, Command, StatusFlags};
use mysql_common::io::ParseBuf;
use mysql_common::packets::{CommonOkPacket, OkPacketDeserializer};
use mysql_common::value::{TextValue, ValueDeserializer};

use super::errors::{malformed, server_error};
use super::handshake::Channel;
use super::packets::{ERR, OK, PacketStream};
use crate::types::error::{Error, ErrorKind, Result};

/// The first byte of the server's other replies to a query.
const LOCAL_INFILE: u8 = 0xfb;
const EOF: u8 = 0xfe;

/// The servers' own limit on a table.
const MAX_COLUMNS: u64 = 4096;

/// The limit on the memory that the rows of one result take.
const MAX_RESULT_BYTES: usize = 64 << 20;

pub(crate) struct Client {
    stream: PacketStream,
    /// Whether the reply to the last statement has been read to its end.
    is_ready: bool,
    pub(crate) channel: Channel,
    /// The connection id in the server's greeting. A proxy puts its own there.
    pub(crate) greeting_id: u32,
}

#[derive(Default)]
pub(crate) struct QueryResult {
    pub(crate) rows: Vec<Row>,
    /// How many rows the statement changed. A row that it set to the values it had does not count.
    pub(crate) affected_rows: u64,
    /// The value that the statement gave to `LAST_INSERT_ID`.
    pub(crate) last_insert_id: Option<u64>,
    /// Whether the statement has left a transaction open. It is read only for one that gives no rows.
    pub(crate) is_in_transaction: bool,
}

/// The number and the text of an error with which the server has answered a statement.
pub(crate) type ServerError = (u16, Error);

pub(crate) struct Row(Vec<Value>);

impl Row {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns `None` for a column that is missing, `NULL` or not UTF-8.
    pub(crate) fn text(&self, index: usize) -> Option<&str> {
        match self.0.get(index)? {
            Value::Bytes(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// Returns 0 for a column that is missing, `NULL` or not a number.
    pub(crate) fn number(&self, index: usize) -> u64 {
        (self.text(index).and_then(|text| text.parse().ok())).unwrap_or(0)
    }
}

impl Client {
    pub(super) fn new(stream: PacketStream, channel: Channel, greeting_id: u32) -> Self {
        Self {
            stream,
            is_ready: true,
            channel,
            greeting_id,
        }
    }

    /// Runs one statement.
    pub(crate) async fn query(&mut self, statement: &str) -> Result<QueryResult> {
        let result = self.query_with_code(statement).await?;
        result.map_err(|(_, error)| error)
    }

    /// The inner result is the statement's own. The outer error means that the connection has failed.
    pub(crate) async fn query_with_code(
        &mut self,
        statement: &str,
    ) -> Result<Result<QueryResult, ServerError>> {
        if !std::mem::take(&mut self.is_ready) {
            return Err(Error::unavailable("the connection to MySQL has failed"));
        }
        let exchanged = self.exchange(statement).await;
        let result = exchanged.map_err(|error| error.with_kind(ErrorKind::Unavailable))?;
        self.is_ready = true;
        Ok(result)
    }

    /// Runs a statement that gives one row.
    pub(crate) async fn query_row(&mut self, statement: &str) -> Result<Row> {
        let no_row = || Error::unavailable("MySQL answered with no row");
        self.query(statement).await?.rows.pop().ok_or_else(no_row)
    }

    /// Resolves when the connection ends between statements. It is cancel-safe. The only thing that a
    /// server sends unasked is its reason for closing the connection, so any data counts as the end.
    pub(crate) async fn closed(&mut self) {
        self.stream.readable().await;
    }

    async fn exchange(&mut self, statement: &str) -> Result<Result<QueryResult, ServerError>> {
        let command = [&[Command::COM_QUERY as u8], statement.as_bytes()].concat();
        self.stream.send_command(&command).await?;
        let packet = self.stream.receive().await?;
        match packet.first() {
            Some(&OK) => parse_ok(&packet).map(Ok),
            Some(&ERR) => Ok(Err(parse_error(&packet))),
            Some(&LOCAL_INFILE) => Err(Error::unavailable(
                "MySQL asked for a local file, which distlock never sends",
            )),
            _ => match ParseBuf(&packet).checked_eat_lenenc_int() {
                Some(columns @ 1..=MAX_COLUMNS) => self.read_rows(columns as usize).await,
                _ => Err(malformed("number of columns")),
            },
        }
    }

    async fn read_rows(&mut self, columns: usize) -> Result<Result<QueryResult, ServerError>> {
        // Columns are read by position, so their definitions are skipped. An `EOF` packet follows them.
        for index in 0..=columns {
            let packet = self.stream.receive().await?;
            if packet.first() == Some(&ERR) {
                return Ok(Err(parse_error(&packet)));
            }
            if is_eof(&packet) != (index == columns) {
                return Err(malformed("list of columns"));
            }
        }
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while bytes <= MAX_RESULT_BYTES {
            let packet = self.stream.receive().await?;
            if packet.first() == Some(&ERR) {
                return Ok(Err(parse_error(&packet)));
            }
            if is_eof(&packet) {
                return Ok(Ok(QueryResult {
                    rows,
                    ..QueryResult::default()
                }));
            }
            rows.push(parse_row(&packet, columns).ok_or_else(|| malformed("row"))?);
            bytes += packet.len() + size_of::<Row>() + columns * size_of::<Value>();
        }
        Err(Error::unavailable("MySQL sent a result of over 64 MiB"))
    }
}

impl Drop for Client {
    /// Sends `COM_QUIT` if that is possible at once, since the server logs a warning without it. It is
    /// not sent during a statement, where unread data would hide from the server that the client has gone.
    fn drop(&mut self) {
        if self.is_ready {
            let quit = self.stream.send_command(&[Command::COM_QUIT as u8]);
            let _ = quit.now_or_never();
        }
    }
}

/// A row can start with the same byte, but is then longer.
fn is_eof(packet: &[u8]) -> bool {
    packet.first() == Some(&EOF) && packet.len() < 9
}

fn parse_ok(packet: &[u8]) -> Result<QueryResult> {
    let parsed: OkPacketDeserializer<'_, CommonOkPacket> = ParseBuf(packet)
        .parse(CapabilityFlags::CLIENT_PROTOCOL_41)
        .map_err(|_| malformed("OK packet"))?;
    let ok = parsed.into_inner();
    Ok(QueryResult {
        rows: Vec::new(),
        affected_rows: ok.affected_rows(),
        last_insert_id: ok.last_insert_id(),
        is_in_transaction: (ok.status_flags()).contains(StatusFlags::SERVER_STATUS_IN_TRANS),
    })
}

fn parse_error(packet: &[u8]) -> ServerError {
    let code = match *packet {
        [_, low, high, ..] => u16::from_le_bytes([low, high]),
        _ => 0,
    };
    (code, server_error(packet))
}

fn parse_row(packet: &[u8], columns: usize) -> Option<Row> {
    let mut rest = ParseBuf(packet);
    let mut values = Vec::with_capacity(columns);
    for _ in 0..columns {
        values.push(rest.parse::<ValueDeserializer<TextValue>>(()).ok()?.0);
    }
    rest.is_empty().then_some(Row(values))
}
