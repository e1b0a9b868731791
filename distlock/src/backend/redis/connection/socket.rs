//! A socket to one server.

use std::io;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use redis::{Cmd, RedisResult, Value};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::frame::Frame;
use crate::backend::redis::config::{Endpoint, Login};

/// Short enough for the load balancers that forget an idle connection after a minute.
const KEEPALIVE: Duration = Duration::from_secs(30);
/// The two replies that an uncontended lock gets.
const USUAL: [(&[u8], Value); 2] = [(b"+OK\r\n", Value::Okay), (b":1\r\n", Value::Int(1))];

pub(crate) struct Connection {
    pub(crate) replies: BoxStream<'static, RedisResult<Value>>,
    pub(crate) writer: Box<dyn AsyncWrite + Send + Unpin>,
}

impl Connection {
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub(crate) async fn dial(endpoint: &Endpoint, login: &Login) -> io::Result<Self> {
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

    /// Sends the commands, and reads one value for each. A confirmed subscription reads as `OK`.
    pub(crate) async fn exchange(&mut self, commands: &[Cmd]) -> io::Result<Vec<Value>> {
        let bytes: Vec<u8> = commands.iter().flat_map(Cmd::get_packed_command).collect();
        self.writer.write_all(&bytes).await?;
        self.writer.flush().await?;
        let mut replies = Vec::new();
        while replies.len() < commands.len() {
            let value = self.replies.next().await;
            let value = value.ok_or(io::ErrorKind::UnexpectedEof)?;
            match value.map_err(io::Error::other)?.into() {
                Frame::Reply(reply) => replies.push(reply),
                Frame::Confirmation(..) => replies.push(Value::Okay),
                // A waiter that misses a message finds its grant at its next poll.
                Frame::Message { .. } | Frame::Other => {}
            }
        }
        Ok(replies)
    }
}
