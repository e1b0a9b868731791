//! What an error from etcd means for the request, for its connection and for the caller.

use std::error::Error as _;

use tonic::{Code, Status};

use crate::backend::etcd::config::Endpoint;
use crate::types::error::{Error, ErrorKind};

/// A request that failed.
#[derive(Clone)]
pub(in crate::backend::etcd) struct Failure {
    pub(in crate::backend::etcd) cause: Cause,
    pub(in crate::backend::etcd) error: Error,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::backend::etcd) enum Cause {
    /// The request did not run, because its lease has ended.
    LeaseNotFound,
    /// The request did not run, because its revision has been compacted.
    Compacted,
    /// The request did not run, and would be refused on any connection.
    Refused,
    /// The database is full, or the server is overloaded. The request may have run even so.
    Exhausted,
    /// The request did not run, because the connection needs a new login.
    StaleLogin,
    /// The request did not run, because this member cannot serve it.
    NotServing,
    /// Nothing is known. The request may have run, or may still run.
    Unknown,
}

impl Failure {
    pub(super) fn new(endpoint: &Endpoint, status: &Status) -> Self {
        // etcd uses one code for several of its errors, and its own client also reads their texts.
        let says = |text| status.message().contains(text);
        // An error of the transport has a source, whose text the message repeats.
        let error = match status.source() {
            Some(source) => Error::unavailable(endpoint.to_string()).with_source(source),
            None => Error::unavailable(format!("{endpoint}: {}", status.message())),
        };
        let config = |error: Error| error.with_kind(ErrorKind::Config);
        let (cause, error) = match status.code() {
            _ if says("invalid auth token") || says("revision of auth store is old") => {
                (Cause::StaleLogin, error)
            }
            _ if says("user name is empty") => {
                let note = "it needs a login, as in etcd://user:password@host";
                (Cause::StaleLogin, config(error).with_note(note))
            }
            _ if says("permission denied") => {
                let note = "the user needs a role with readwrite on every key under the prefix";
                (Cause::Refused, config(error).with_note(note))
            }
            _ if says("etcdserver: no leader") || says("learner") || says("not capable") => {
                (Cause::NotServing, error)
            }
            _ if says("requested lease not found") => (Cause::LeaseNotFound, error),
            _ if says("has been compacted") => (Cause::Compacted, error),
            Code::ResourceExhausted => (Cause::Exhausted, error),
            Code::InvalidArgument
            | Code::FailedPrecondition
            | Code::PermissionDenied
            | Code::Unauthenticated
            | Code::Unimplemented => (Cause::Refused, config(error)),
            _ => (Cause::Unknown, error),
        };
        Self { cause, error }
    }

    /// Whether the same request could succeed on a new connection.
    pub(super) fn is_of_connection(&self) -> bool {
        matches!(
            self.cause,
            Cause::StaleLogin | Cause::NotServing | Cause::Unknown
        )
    }

    pub(in crate::backend::etcd) fn may_have_run(&self) -> bool {
        matches!(self.cause, Cause::Exhausted | Cause::Unknown)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            cause: Cause::Unknown,
            error,
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}
