//! A client connection to MySQL or MariaDB that logs in and runs text queries. It knows nothing of locks.
//!
//! It is not `mysql_async`, because that crate takes neither a rustls `ClientConfig` nor a stream. Its
//! own verifier refuses what ordinary `openssl` commands make: a certificate that is marked as a CA, and
//! one of X.509 version 1 even if nothing is to be verified. Its other TLS backend needs OpenSSL to build.
//!
//! `mysql_common` encodes and parses the packets, and these files only put them in order:
//!
//! - `query.rs` sends a statement and reads its result.
//! - `handshake.rs` opens the socket, reads the greeting, starts TLS and sends the login.
//! - `auth.rs` answers the server's authentication plugins.
//! - `packets.rs` sends and receives single packets.
//! - `errors.rs` turns failures into errors of the right kind.
//! - `settings.rs` says where and how to connect.

mod auth;
mod errors;
mod handshake;
mod packets;
mod query;
mod settings;
#[cfg(test)]
mod tests;

pub(super) use self::auth::parse_public_key;
pub(super) use self::handshake::{Channel, Handshake};
pub(super) use self::query::{Client, QueryResult, Row};
pub(super) use self::settings::{AuthSettings, Plugin, Settings, SslMode, TlsSettings};
