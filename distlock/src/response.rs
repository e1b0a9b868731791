//! An [`Error`] as a web framework's response. The client is shown no key and no server address.

use axum_core::response::{IntoResponse, Response};
use http::{StatusCode, header};

use crate::error::{Error, ErrorKind};

/// Busy is 409 with `Retry-After`, unavailable or lost is 503, and the rest is 500. The details go
/// to the log, not to the client.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        if self.kind() == ErrorKind::Busy {
            let retry = [(header::RETRY_AFTER, "1")];
            return (StatusCode::CONFLICT, retry, "busy, try again").into_response();
        }
        tracing::error!(error = %self, "a request failed on its lock");
        match self.kind() {
            ErrorKind::Unavailable | ErrorKind::Lost => {
                (StatusCode::SERVICE_UNAVAILABLE, "temporarily unavailable")
            }
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal error"),
        }
        .into_response()
    }
}
