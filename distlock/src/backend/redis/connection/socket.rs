//! A TCP, TLS or Unix socket to one server, read as a stream of RESP values.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use redis::{Cmd, RedisResult, Value};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::frame::Frame;
use crate::backend::redis::config::{ConnectOptions, Endpoint};

/// The idle time before a TCP keep-alive probe. Some load balancers drop a connection that has been
/// idle for a minute.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(super) struct Socket {
    /// Every value that the server sends, both replies and pushes.
    pub(super) replies: BoxStream<'static, RedisResult<Value>>,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    /// How much of the buffer that `poll_write_all` is writing has been accepted.
    bytes_written: usize,
}

impl Socket {
    #[cfg_attr(not(feature = "tls"), expect(unused_variables))]
    pub(super) async fn connect(endpoint: &Endpoint, options: &ConnectOptions) -> io::Result<Self> {
        match endpoint {
            Endpoint::Tcp(host, port) => {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                SockRef::from(&stream)
                    .set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
                #[cfg(feature = "tls")]
                if let Some(tls) = &options.tls {
                    return Ok(Self::from_halves(tokio::io::split(
                        tls.connect(host, stream).await?,
                    )));
                }
                Ok(Self::from_halves(stream.into_split()))
            }
            #[cfg(unix)]
            Endpoint::Unix(path) => Ok(Self::from_halves(
                tokio::net::UnixStream::connect(path).await?.into_split(),
            )),
            #[cfg(not(unix))]
            Endpoint::Unix(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn from_halves<R, W>((reader, writer): (R, W)) -> Self
    where
        R: AsyncRead + Send + Unpin + 'static,
        W: AsyncWrite + Send + Unpin + 'static,
    {
        let state = Box::new((combine::stream::Decoder::new(), reader));
        let replies = stream::unfold(state, |mut state| async {
            let (decoder, reader) = &mut *state;
            let value = redis::parse_redis_value_async(decoder, reader).await;
            Some((value, state))
        });
        Self {
            replies: replies.boxed(),
            writer: Box::new(writer),
            bytes_written: 0,
        }
    }

    /// Writes `out`, and clears it once all of it is written. Until then, it may only be appended to.
    pub(super) fn poll_write_all(
        &mut self,
        cx: &mut Context<'_>,
        out: &mut Vec<u8>,
    ) -> Poll<io::Result<()>> {
        let mut writer = Pin::new(&mut self.writer);
        while self.bytes_written < out.len() {
            match ready!(writer.as_mut().poll_write(cx, &out[self.bytes_written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.bytes_written += count,
            }
        }
        if self.bytes_written > 0 {
            ready!(writer.poll_flush(cx))?;
            out.clear();
            self.bytes_written = 0;
        }
        Poll::Ready(Ok(()))
    }

    /// Sends `commands` and reads one value for each, for the handshake. A confirmed subscription
    /// is returned as `OK`.
    pub(super) async fn round_trip(&mut self, commands: &[Cmd]) -> io::Result<Vec<Value>> {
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
                // A waiter that misses a notification finds its hand-off when it next polls.
                Frame::Message { .. } | Frame::Other => {}
            }
        }
        Ok(replies)
    }
}
