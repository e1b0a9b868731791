//! The stream that the driver uses. It reads along with the server's messages until the login has ended.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use super::socket::{Io, Socket};

/// A socket, with or without TLS.
pub(super) enum Transport {
    Plain(Socket),
    Tls(Box<dyn TlsStream + Send + Unpin>),
}

/// What the server has said during the login.
#[derive(Default)]
pub(super) struct Seen {
    /// The method that the server asked for first, by its name in `require_auth`.
    pub(super) method: OnceLock<&'static str>,
    /// The process id in `BackendKeyData`.
    pub(super) pid: OnceLock<u32>,
}

pub(super) struct Stream {
    transport: Transport,
    /// The bytes of a message that has not fully arrived. It is `None` once the login has ended.
    partial: Option<Vec<u8>>,
    /// A request for one of these fails the read, so the driver never answers it.
    refused_methods: Vec<&'static str>,
    seen: Arc<Seen>,
}

impl Stream {
    pub(super) fn new(transport: Transport, refused: Vec<&'static str>, seen: Arc<Seen>) -> Self {
        Self {
            transport,
            partial: Some(Vec::new()),
            refused_methods: refused,
            seen,
        }
    }

    fn io(&mut self) -> Pin<&mut dyn Io> {
        match &mut self.transport {
            Transport::Plain(socket) => Pin::new(socket),
            Transport::Tls(stream) => Pin::new(stream),
        }
    }

    /// A message is a tag, a length of four bytes that counts itself, and a body.
    fn watch(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(mut partial) = self.partial.take() else {
            return Ok(());
        };
        partial.extend_from_slice(bytes);
        let mut rest = partial.as_slice();
        while let Some((&tag, after_tag)) = rest.split_first()
            && let Some(length) = number(after_tag)
            && let Some((message, later)) = after_tag.split_at_checked(length as usize)
        {
            match (tag, message.get(4..).and_then(number)) {
                (b'R', Some(code)) => {
                    let method = self.seen.method.get_or_init(|| method_name(code));
                    if self.refused_methods.contains(method) {
                        return Err(io::ErrorKind::PermissionDenied.into());
                    }
                }
                (b'K', Some(pid)) => drop(self.seen.pid.set(pid)),
                (b'Z', _) => return Ok(()),
                _ => {}
            }
            rest = later;
        }
        partial.drain(..partial.len() - rest.len());
        self.partial = Some(partial);
        Ok(())
    }
}

fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_be_bytes)
}

/// Code 10 stands for any SASL mechanism, but the driver answers only for SCRAM.
fn method_name(code: u32) -> &'static str {
    match code {
        0 => "none",
        3 => "password",
        5 => "md5",
        7 => "gss",
        9 => "sspi",
        10 => "scram-sha-256",
        _ => "unknown",
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(self.io().poll_read(cx, buffer))?;
        let watched = self.watch(&buffer.filled()[before..]);
        Poll::Ready(watched.inspect_err(|_| buffer.set_filled(before)))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.io().poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_shutdown(cx)
    }
}

impl TlsStream for Stream {
    fn channel_binding(&self) -> ChannelBinding {
        match &self.transport {
            Transport::Plain(_) => ChannelBinding::none(),
            Transport::Tls(stream) => stream.channel_binding(),
        }
    }
}

/// Takes the place of the driver's TLS handshake, and returns the stream as it is. The driver asks for
/// the channel binding only of a stream that it has got from a handshake.
pub(super) struct AlreadyNegotiated;

impl TlsConnect<Stream> for AlreadyNegotiated {
    type Stream = Stream;
    type Error = Infallible;
    type Future = Ready<Result<Stream, Infallible>>;

    fn connect(self, stream: Stream) -> Self::Future {
        ready(Ok(stream))
    }
}
