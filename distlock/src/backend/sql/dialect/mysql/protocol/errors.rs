//! Reports a failure as `Config` if a retry cannot help, and as `Unavailable` otherwise.

use std::io;

use mysql_common::constants::CapabilityFlags;
use mysql_common::io::ParseBuf;
use mysql_common::packets::ErrPacket;
use tokio_rustls::rustls;

use crate::types::error::{Error, ErrorKind};

/// The error for a packet that the protocol does not allow. It never quotes the packet.
pub(super) fn malformed(what: &str) -> Error {
    Error::unavailable(format!("MySQL sent a malformed {what}"))
}

pub(super) fn io_error(cause: io::Error) -> Error {
    let kind = match cause.kind() {
        // This is how rustls reports that either side has refused the other.
        io::ErrorKind::InvalidData => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    let remedy = match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::AlertReceived(_) | rustls::Error::PeerIncompatible(_)) => Some(
            "check that the server trusts the CA of ssl-cert, and that it has TLS 1.2 or 1.3 with \
             an ECDHE cipher suite",
        ),
        _ => None,
    };
    let error = Error::new(kind, "MySQL").with_source(cause);
    remedy.into_iter().fold(error, Error::with_note)
}

/// The error that the server reports in an `ERR` packet.
pub(super) fn server_error(packet: &[u8]) -> Error {
    // An error that is sent in place of the greeting has no SQLSTATE.
    let format = match packet.get(3) {
        Some(b'#') => CapabilityFlags::CLIENT_PROTOCOL_41,
        _ => CapabilityFlags::empty(),
    };
    let Ok(ErrPacket::Error(error)) = ParseBuf(packet).parse(format) else {
        return malformed("error");
    };
    let (code, state) = (error.error_code(), error.sql_state_ref());
    let message = format!("MySQL: {error}");
    if let Some(remedy) = remedy(code) {
        return Error::config(message).with_note(remedy);
    }
    // SQLSTATE classes 28 and 42 cover a failed login, a missing privilege and a server without named
    // locks. The two codes say that the user has too many connections, which can pass.
    match state.map(|state| state.as_bytes()) {
        Some([b'2', b'8', ..] | [b'4', b'2', ..]) if ![1203, 1226].contains(&code) => {
            Error::config(message)
        }
        _ => Error::unavailable(message),
    }
}

/// What to do about an error that refuses a login.
fn remedy(code: u16) -> Option<&'static str> {
    Some(match code {
        1044 | 1049 => "correct the URL's database, or leave it out",
        1045 | 1698 => "check the user, the password, and whether the account requires TLS",
        1130 => "create an account for this client's host",
        1820 | 1862 => "give the account a new password",
        3118 | 4151 => "unlock the account",
        3159 => "set ssl-mode to REQUIRED or a stricter mode",
        _ => return None,
    })
}
