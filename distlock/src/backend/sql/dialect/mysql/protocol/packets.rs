//! Sends and receives single packets, over TCP, TLS or a Unix socket.

use bytes::BytesMut;
use mysql_common::proto::codec::PacketCodec;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use super::errors::io_error;
use crate::types::error::{Error, Result};

/// The limit on a packet in either direction. The largest real ones carry the logs of a lease table, and
/// stay below 1 MiB.
pub(super) const MAX_PACKET_BYTES: u32 = 8 << 20;

/// The first byte of the server's packets of each type.
pub(super) const OK: u8 = 0x00;
pub(super) const ERR: u8 = 0xff;

pub(super) trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

pub(super) struct PacketStream {
    transport: Box<dyn Transport>,
    /// It numbers the packets of an exchange, and refuses one that is out of order or too long.
    codec: PacketCodec,
    /// The bytes that have arrived and have not been decoded.
    received: BytesMut,
}

impl PacketStream {
    pub(super) fn new(transport: impl Transport + 'static) -> Self {
        let mut codec = PacketCodec::default();
        codec.max_allowed_packet = MAX_PACKET_BYTES as usize;
        Self {
            transport: Box::new(transport),
            codec,
            received: BytesMut::with_capacity(4096),
        }
    }

    pub(super) async fn send(&mut self, mut packet: &[u8]) -> Result<()> {
        let mut bytes = BytesMut::new();
        (self.codec.encode(&mut packet, &mut bytes))
            .map_err(|cause| Error::config("cannot send a packet to MySQL").with_source(cause))?;
        self.transport.write_all(&bytes).await.map_err(io_error)?;
        self.transport.flush().await.map_err(io_error)
    }

    /// Sends the first packet of a new exchange.
    pub(super) async fn send_command(&mut self, packet: &[u8]) -> Result<()> {
        self.check_nothing_is_unread()?;
        self.codec.reset_seq_id();
        self.send(packet).await
    }

    pub(super) async fn receive(&mut self) -> Result<Vec<u8>> {
        let invalid = |cause| {
            Error::unavailable("the server does not follow MySQL's protocol").with_source(cause)
        };
        let mut packet = Vec::new();
        while !(self.codec.decode(&mut self.received, &mut packet)).map_err(invalid)? {
            let count = self.transport.read_buf(&mut self.received).await;
            if count.map_err(io_error)? == 0 {
                return Err(Error::unavailable("the connection to MySQL closed"));
            }
        }
        Ok(packet)
    }

    /// Resolves when there are bytes to decode, or the connection has ended. It is cancel-safe.
    pub(super) async fn readable(&mut self) {
        if self.received.is_empty() {
            let _ = self.transport.read_buf(&mut self.received).await;
        }
    }

    /// Runs the TLS handshake. The numbering of the packets goes on.
    pub(super) async fn into_tls(self, connector: &TlsConnector, host: &str) -> Result<Self> {
        // Anyone on the path could have written these bytes, and they would pass for the server's.
        self.check_nothing_is_unread()?;
        let name = ServerName::try_from(host.to_owned()).map_err(|_| {
            Error::config("TLS needs a valid DNS name or an IP address as the URL's host")
        })?;
        let transport = connector.connect(name, self.transport).await;
        Ok(Self {
            transport: Box::new(transport.map_err(io_error)?),
            ..self
        })
    }

    fn check_nothing_is_unread(&self) -> Result<()> {
        match self.received.is_empty() {
            true => Ok(()),
            false => Err(Error::unavailable("MySQL sent data that was not asked for")),
        }
    }
}
