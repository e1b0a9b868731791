//! A socket to one server, logged in.

use std::io;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use redis::{Cmd, RedisResult, ServerError, Value, cmd};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::config::{Endpoint, Login};
use crate::error::{Error, ErrorKind, Result};

/// Short enough for the load balancers that forget an idle connection after a minute.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(super) struct Connection {
    pub(super) replies: BoxStream<'static, RedisResult<Value>>,
    pub(super) writer: Box<dyn AsyncWrite + Send + Unpin>,
}

impl Connection {
    /// Also says whether the connection is subscribed to `channel`.
    pub(super) async fn open(
        endpoint: &Endpoint,
        login: &Login,
        channel: Option<&[u8]>,
    ) -> Result<(Self, bool)> {
        let unreachable =
            |cause| Error::unavailable(format!("cannot reach Redis at {endpoint}")).because(cause);
        let mut connection = Self::dial(endpoint).await.map_err(unreachable)?;

        let mut commands = login_commands(login);
        if channel.is_some() {
            // Only RESP3 carries messages and replies on one connection.
            commands.push(cmd("HELLO").arg(3).clone());
        }
        for reply in connection.exchange(&commands).await.map_err(unreachable)? {
            if let Value::ServerError(refusal) = reply {
                return Err(refused_login(endpoint, login, &refusal));
            }
        }
        let hears = match channel {
            Some(channel) => connection.subscribe(channel).await.map_err(unreachable)?,
            None => false,
        };
        Ok((connection, hears))
    }

    async fn dial(endpoint: &Endpoint) -> io::Result<Self> {
        match endpoint {
            Endpoint::Tcp(host, port) => {
                let socket = TcpStream::connect((host.as_str(), *port)).await?;
                socket.set_nodelay(true)?;
                SockRef::from(&socket)
                    .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
                Ok(Self::over(socket))
            }
            #[cfg(unix)]
            Endpoint::Unix(path) => Ok(Self::over(tokio::net::UnixStream::connect(path).await?)),
            #[cfg(not(unix))]
            Endpoint::Unix(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn over(socket: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = tokio::io::split(socket);
        let state = Box::new((combine::stream::Decoder::new(), reader));
        let replies = stream::unfold(state, |mut state| async {
            let value = redis::parse_redis_value_async(&mut state.0, &mut state.1).await;
            Some((value, state))
        });
        Self {
            replies: replies.boxed(),
            writer: Box::new(writer),
        }
    }

    /// Sends the commands, and reads one value for each.
    async fn exchange(&mut self, commands: &[Cmd]) -> io::Result<Vec<Value>> {
        let bytes: Vec<u8> = commands.iter().flat_map(Cmd::get_packed_command).collect();
        self.writer.write_all(&bytes).await?;
        self.writer.flush().await?;
        let mut replies = Vec::new();
        for _ in commands {
            let reply = self
                .replies
                .next()
                .await
                .ok_or(io::ErrorKind::UnexpectedEof)?;
            replies.push(reply.map_err(io::Error::other)?);
        }
        Ok(replies)
    }

    async fn subscribe(&mut self, channel: &[u8]) -> io::Result<bool> {
        let replies = self
            .exchange(&[cmd("SUBSCRIBE").arg(channel).clone()])
            .await?;
        if let [Value::ServerError(refusal)] = &replies[..] {
            tracing::debug!(%refusal, "cannot subscribe, so waiters will poll");
            return Ok(false);
        }
        Ok(true)
    }
}

fn login_commands(login: &Login) -> Vec<Cmd> {
    let mut commands = Vec::new();
    if login.user.is_some() || login.password.is_some() {
        let password = login.password.as_deref().unwrap_or_default();
        commands.push(cmd("AUTH").arg(&login.user).arg(password).clone());
    }
    if login.database != 0 {
        commands.push(cmd("SELECT").arg(login.database).clone());
    }
    commands
}

fn text(refusal: &ServerError) -> String {
    format!(
        "{} {}",
        refusal.code(),
        refusal.details().unwrap_or_default()
    )
}

/// What an error reply means to the caller.
pub(super) fn refused(endpoint: &Endpoint, refusal: &ServerError) -> Error {
    let text = text(refusal);
    // Inside a script, a missing right comes as a plain ERR.
    let denials = [
        "ACL failure",
        "can't run this command",
        "can't access",
        "unknown command",
    ];
    let kind = match refusal.code() {
        "NOAUTH" | "WRONGPASS" | "NOPERM" | "NOPROTO" | "DENIED" => ErrorKind::Config,
        _ if denials.iter().any(|denial| text.contains(denial)) => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("Redis at {endpoint} refused: {text}"))
}

fn refused_login(endpoint: &Endpoint, login: &Login, refusal: &ServerError) -> Error {
    let mut text = text(refusal);
    // A server that does not know a command repeats its arguments.
    if let Some(echo) = text.find(", with args") {
        text.truncate(echo);
    }
    let hint = match refusal.code() {
        "NOAUTH" if login.password.is_none() => " (the URL has no password)",
        _ => "",
    };
    let is_passing = ["LOADING", "BUSY"].contains(&refusal.code()) || text.contains("max number");
    let kind = if is_passing {
        ErrorKind::Unavailable
    } else {
        ErrorKind::Config
    };
    Error::new(
        kind,
        format!("Redis at {endpoint} refused the login{hint}: {text}"),
    )
}
