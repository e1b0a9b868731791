//! Opens the sockets of one handshake, and logs each of them in.

use std::io;

use redis::{Cmd, ServerError, Value, cmd};

use super::errors::{command_error, is_temporary, login_error, login_hint};
use super::socket::Socket;
use crate::backend::redis::config::{ConnectOptions, Endpoint};
use crate::types::credentials::Credentials;
use crate::types::error::{Error, ErrorKind, Result};

pub(super) struct Connector<'a> {
    pub(super) endpoint: &'a Endpoint,
    pub(super) options: &'a ConnectOptions,
    /// They are asked for once, however many sockets the handshake opens.
    credentials: Credentials,
}

impl<'a> Connector<'a> {
    pub(super) async fn new(endpoint: &'a Endpoint, options: &'a ConnectOptions) -> Result<Self> {
        Ok(Self {
            endpoint,
            options,
            credentials: options.login.credentials().await?,
        })
    }

    /// Opens a socket, logs in, and returns the reply to `greeting`, which may be an error.
    ///
    /// The inner error means that the server accepted the connection and then closed it.
    pub(super) async fn greet(&self, greeting: &Cmd) -> Result<Result<(Socket, Value)>> {
        let socket = Socket::connect(self.endpoint, self.options).await;
        let mut socket = socket.map_err(|cause| self.io_error(cause))?;
        let Credentials { user, password } = &self.credentials;
        let auth = (user.is_some() || password.is_some()).then(|| {
            let password = password.as_deref().unwrap_or_default();
            cmd("AUTH").arg(user).arg(password).clone()
        });
        let commands = Vec::from_iter(auth.into_iter().chain([greeting.clone()]));
        let mut replies = match socket.round_trip(&commands).await {
            Ok(replies) => replies,
            Err(cause) if is_tls_error(&cause) => return Err(self.io_error(cause)),
            Err(cause) => return Ok(Err(self.io_error(cause))),
        };
        let reply = replies.pop().unwrap_or_default();
        let is_about_login =
            |it: &&ServerError| ["NOAUTH", "DENIED"].contains(&it.code()) || is_temporary(it);
        let refusal = server_errors(&replies).next();
        match refusal.or(server_error(&reply).filter(is_about_login)) {
            Some(refusal) => Err(self.login_error(refusal)),
            None => Ok(Ok((socket, reply))),
        }
    }

    /// Opens a socket with only the commands that every server and proxy has.
    pub(super) async fn log_in(&self) -> Result<Socket> {
        let greeted = self.greet(&cmd("PING")).await?;
        let (socket, reply) = greeted.map_err(|error| match self.credentials.user {
            Some(_) => error.with_note(&format!(
                "if this is twemproxy, it takes no user name{}",
                login_hint(&self.credentials)
            )),
            None => error,
        })?;
        self.check_login(&reply).map(|()| socket)
    }

    /// Fails if `reply` is an error. It is the reply to a command that a login must be allowed.
    pub(super) fn check_login(&self, reply: &Value) -> Result<()> {
        server_error(reply).map_or(Ok(()), |refusal| Err(self.login_error(refusal)))
    }

    /// Sends `commands`, and returns a reply for each, which may be an error.
    pub(super) async fn send(&self, socket: &mut Socket, commands: &[Cmd]) -> Result<Vec<Value>> {
        let replies = socket.round_trip(commands).await;
        let replies = replies.map_err(|cause| self.io_error(cause))?;
        self.fail_if_temporary(&replies).map(|()| replies)
    }

    /// Sends a command at which a proxy may close the connection, and then replaces `socket`.
    ///
    /// A real server can also close it at any time. So this returns `None` only if the connection closes
    /// at the command twice in a row.
    pub(super) async fn try_command(
        &self,
        socket: &mut Socket,
        command: &Cmd,
    ) -> Result<Option<Value>> {
        for _ in 0..2 {
            match socket.round_trip(std::slice::from_ref(command)).await {
                Ok(mut replies) => return self.fail_if_temporary(&replies).map(|()| replies.pop()),
                Err(_) => *socket = self.log_in().await?,
            }
        }
        Ok(None)
    }

    /// Fails if the server is busy or loading. Its error would otherwise be taken for a missing
    /// feature, and that conclusion would last as long as the connection.
    fn fail_if_temporary(&self, replies: &[Value]) -> Result<()> {
        let temporary = server_errors(replies).find(|it| is_temporary(it));
        temporary.map_or(Ok(()), |it| Err(command_error(self.endpoint, it)))
    }

    fn login_error(&self, refusal: &ServerError) -> Error {
        let error = login_error(self.endpoint, &self.credentials, refusal);
        self.options.login.refused(error)
    }

    fn io_error(&self, cause: io::Error) -> Error {
        let kind = match is_tls_error(&cause) {
            true => ErrorKind::Config,
            false => ErrorKind::Unavailable,
        };
        Error::new(kind, format!("cannot reach Redis at {}", self.endpoint)).with_source(cause)
    }
}

/// This is how rustls reports a certificate that one side does not accept.
fn is_tls_error(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::InvalidData || cause.to_string().contains("fatal alert")
}

pub(super) fn server_error(reply: &Value) -> Option<&ServerError> {
    match reply {
        Value::ServerError(server_error) => Some(server_error),
        _ => None,
    }
}

fn server_errors(replies: &[Value]) -> impl Iterator<Item = &ServerError> {
    replies.iter().filter_map(server_error)
}
