//! A socket to one server, logged in.

use std::io;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use redis::{Cmd, RedisResult, ServerError, Value, cmd};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::config::{Endpoint, Login};
use crate::error::{Error, ErrorKind, Result};

/// Short enough for the load balancers that forget an idle connection after a minute.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// The two replies that an uncontended lock gets.
const USUAL: [(&[u8], Value); 2] = [(b"+OK\r\n", Value::Okay), (b":1\r\n", Value::Int(1))];

pub(super) struct Connection {
    pub(super) replies: BoxStream<'static, RedisResult<Value>>,
    pub(super) writer: Box<dyn AsyncWrite + Send + Unpin>,
}

/// What a connection can be told.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hearing {
    Nothing,
    /// Messages on its own channel.
    Plain,
    /// Those, and in a cluster, messages that stay within a shard.
    Sharded,
}

impl Connection {
    /// Logs in, and subscribes to `channel` if the server allows that.
    pub(super) async fn open(
        endpoint: &Endpoint,
        login: &Login,
        channel: Option<&[u8]>,
    ) -> Result<(Self, Hearing)> {
        let unreachable = |cause: io::Error| {
            // How rustls reports a certificate that one side does not accept.
            let is_tls = cause.kind() == io::ErrorKind::InvalidData
                || cause.to_string().contains("fatal alert");
            let kind = if is_tls {
                ErrorKind::Config
            } else {
                ErrorKind::Unavailable
            };
            Error::new(kind, format!("cannot reach Redis at {endpoint}")).because(cause)
        };
        let mut connection = Self::dial(endpoint, login).await.map_err(unreachable)?;

        let mut commands = login_commands(login);
        // Only RESP3 carries messages and replies on one connection. Without it, some reply still
        // has to show that a server is there before a lock is asked of it.
        commands.push(if channel.is_some() {
            cmd("HELLO").arg(3).clone()
        } else {
            cmd("PING")
        });
        let replies = Value::Array(connection.exchange(&commands).await.map_err(unreachable)?);
        if let Some(refusal) = first_refusal(&replies) {
            return Err(refused_login(endpoint, login, refusal));
        }
        let hearing = match channel {
            Some(channel) if connection.subscribe(channel).await.map_err(unreachable)? => {
                let hello = replies.as_sequence().and_then(<[_]>::last);
                hello
                    .and_then(has_shards)
                    .map_or(Hearing::Plain, |()| Hearing::Sharded)
            }
            _ => Hearing::Nothing,
        };
        Ok((connection, hearing))
    }
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    async fn dial(endpoint: &Endpoint, login: &Login) -> io::Result<Self> {
        match endpoint {
            Endpoint::Tcp(host, port) => {
                let socket = TcpStream::connect((host.as_str(), *port)).await?;
                socket.set_nodelay(true)?;
                SockRef::from(&socket)
                    .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
                #[cfg(feature = "tls")]
                if let Some(tls) = &login.tls {
                    return Ok(Self::over(tokio::io::split(
                        tls.secure(host, socket).await?,
                    )));
                }
                Ok(Self::over(socket.into_split()))
            }
            #[cfg(unix)]
            Endpoint::Unix(path) => Ok(Self::over(
                tokio::net::UnixStream::connect(path).await?.into_split(),
            )),
            #[cfg(not(unix))]
            Endpoint::Unix(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn over<R, W>((reader, writer): (R, W)) -> Self
    where
        R: AsyncRead + Send + Unpin + 'static,
        W: AsyncWrite + Send + Unpin + 'static,
    {
        let state = Box::new((combine::stream::Decoder::new(), BufReader::new(reader)));
        let replies = stream::unfold(state, |mut state| async {
            let (decoder, reader) = &mut *state;
            // The parser is costly to poll in vain, and a link looks for replies at every turn.
            if decoder.buffer().is_empty() {
                match reader.fill_buf().await {
                    Ok(bytes) => {
                        let mut usual = USUAL.into_iter();
                        if let Some((text, value)) = usual.find(|(text, _)| bytes.starts_with(text))
                        {
                            reader.consume(text.len());
                            return Some((Ok(value), state));
                        }
                    }
                    Err(error) => return Some((Err(error.into()), state)),
                }
            }
            let value = redis::parse_redis_value_async(decoder, reader).await;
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

/// Whether the reply to `HELLO` is from a cluster node with sharded channels, which came in 7.0.
fn has_shards(hello: &Value) -> Option<()> {
    let field = |name: &str| {
        let (_, value) = hello
            .as_map_iter()?
            .find(|(key, _)| matches!(key, Value::BulkString(key) if key == name.as_bytes()))?;
        redis::from_redis_value_ref::<String>(value).ok()
    };
    let major: u32 = field("version")?.split('.').next()?.parse().ok()?;
    (field("mode")? == "cluster" && major >= 7).then_some(())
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
    let details = refusal.details().unwrap_or_default();
    // A server that does not know a command repeats its arguments, even a password.
    let details = details.split(", with args").next().unwrap_or_default();
    format!("{} {details}", refusal.code())
}

pub(super) fn first_refusal(value: &Value) -> Option<&ServerError> {
    match value {
        Value::ServerError(refusal) => Some(refusal),
        Value::Array(values) => values.iter().find_map(first_refusal),
        _ => None,
    }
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
        "cluster support disabled",
    ];
    let kind = match refusal.code() {
        "NOAUTH" | "WRONGPASS" | "NOPERM" | "NOPROTO" | "DENIED" => ErrorKind::Config,
        _ if denials.iter().any(|denial| text.contains(denial)) => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    let is_about_lua = kind == ErrorKind::Config
        && ["'eval", "`eval"]
            .iter()
            .any(|name| text.to_lowercase().contains(name));
    let hint = if is_about_lua {
        " (without Lua, add scripts=off to the URL)"
    } else {
        ""
    };
    Error::new(kind, format!("Redis at {endpoint} refused{hint}: {text}"))
}

fn refused_login(endpoint: &Endpoint, login: &Login, refusal: &ServerError) -> Error {
    let text = text(refusal);
    let hint = match refusal.code() {
        "NOAUTH" if login.password.is_none() => " (the URL has no password)",
        _ => "",
    };
    let is_passing = ["LOADING", "BUSY", "MASTERDOWN", "MISCONF"].contains(&refusal.code())
        || text.contains("max number");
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
