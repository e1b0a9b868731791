//! Turns an [`Error`] into the response of a web framework. The client is shown neither the key nor
//! the server's address.

use crate::types::error::{Error, ErrorKind};

#[derive(Clone, Copy, PartialEq)]
enum ResponseKind {
    Busy,
    Unavailable,
    Internal,
}

impl ResponseKind {
    fn of(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Busy => Self::Busy,
            ErrorKind::Unavailable | ErrorKind::Lost => Self::Unavailable,
            _ => Self::Internal,
        }
    }

    /// Also logs any error except `Busy`, since the client gets no details.
    fn logged(error: &Error) -> Self {
        let kind = Self::of(error);
        if kind != Self::Busy {
            tracing::error!(%error, "a request failed on its lock");
        }
        kind
    }

    fn text(self) -> &'static str {
        match self {
            Self::Busy => "busy, try again",
            Self::Unavailable => "temporarily unavailable",
            Self::Internal => "internal error",
        }
    }
}

/// Busy is 409 with `Retry-After`, unavailable or lost is 503, and the rest is 500.
#[cfg(feature = "axum")]
impl axum_core::response::IntoResponse for Error {
    fn into_response(self) -> axum_core::response::Response {
        use http::{StatusCode, header::RETRY_AFTER};
        let kind = ResponseKind::logged(&self);
        let status = match kind {
            ResponseKind::Busy => StatusCode::CONFLICT,
            ResponseKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ResponseKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let retry = (kind == ResponseKind::Busy).then_some([(RETRY_AFTER, "1")]);
        (status, retry, kind.text()).into_response()
    }
}

/// Busy is 409 with `Retry-After`, unavailable or lost is 503, and the rest is 500.
#[cfg(feature = "actix")]
impl actix_web::ResponseError for Error {
    fn status_code(&self) -> actix_web::http::StatusCode {
        use actix_web::http::StatusCode;
        match ResponseKind::of(self) {
            ResponseKind::Busy => StatusCode::CONFLICT,
            ResponseKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ResponseKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn error_response(&self) -> actix_web::HttpResponse {
        use actix_web::http::header::{ContentType, RETRY_AFTER};
        let kind = ResponseKind::logged(self);
        let mut response = actix_web::HttpResponse::build(self.status_code());
        if kind == ResponseKind::Busy {
            response.insert_header((RETRY_AFTER, "1"));
        }
        response.content_type(ContentType::plaintext());
        response.body(kind.text())
    }
}

/// Busy is `ABORTED`, unavailable or lost is `UNAVAILABLE`, and the rest is `INTERNAL`.
#[cfg(feature = "tonic")]
impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        let kind = ResponseKind::logged(&error);
        let code = match kind {
            ResponseKind::Busy => tonic::Code::Aborted,
            ResponseKind::Unavailable => tonic::Code::Unavailable,
            ResponseKind::Internal => tonic::Code::Internal,
        };
        Self::new(code, kind.text())
    }
}
