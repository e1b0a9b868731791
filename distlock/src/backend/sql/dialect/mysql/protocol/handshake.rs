//! Opens a connection: the socket, the server's greeting, the upgrade to TLS, and the login.

use std::io;
use std::time::Duration;

use mysql_common::collations::CollationId;
use mysql_common::constants::CapabilityFlags;
use mysql_common::io::ParseBuf;
use mysql_common::packets::{AuthPlugin, HandshakePacket, HandshakeResponse, SslRequest};
use mysql_common::proto::MySerialize;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use super::auth::Authenticator;
use super::errors::{malformed, server_error};
use super::packets::{ERR, MAX_PACKET_BYTES, PacketStream};
use super::query::Client;
use super::settings::{Settings, SslMode};
use crate::backend::timeout::with_timeout;
use crate::types::credentials::Credentials;
use crate::types::error::{Error, Result};

/// The idle time before a TCP keep-alive probe. Some load balancers drop a connection that has been
/// idle for a minute, and that of a waiter is idle while it waits.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// The first byte of a greeting.
const PROTOCOL_VERSION: u8 = 10;

/// Every server since MySQL 4.1 has these.
const NEEDED: CapabilityFlags =
    CapabilityFlags::CLIENT_PROTOCOL_41.union(CapabilityFlags::CLIENT_SECURE_CONNECTION);

/// These are used if the server has them. Local files, compression and several statements in one query
/// are left out on purpose.
const WANTED: CapabilityFlags = CapabilityFlags::CLIENT_LONG_PASSWORD
    .union(CapabilityFlags::CLIENT_TRANSACTIONS)
    .union(CapabilityFlags::CLIENT_PLUGIN_AUTH);

/// `mysql_common` uses the server's version only to choose utf8mb4, which it does from this one.
const UTF8MB4_VERSION: (u16, u16, u16) = (5, 5, 3);

/// How the packets reach the server.
#[derive(Clone, Copy, Default)]
pub(crate) struct Channel {
    pub(crate) is_socket: bool,
    pub(crate) is_loopback: bool,
    pub(crate) is_encrypted: bool,
}

/// A connection that is ready for the login.
pub(crate) struct Handshake<'a> {
    settings: &'a Settings,
    stream: PacketStream,
    channel: Channel,
    greeting: HandshakePacket<'static>,
    capabilities: CapabilityFlags,
}

impl<'a> Handshake<'a> {
    /// Connects, and starts TLS if the settings and the server call for it.
    pub(crate) async fn start(settings: &'a Settings) -> Result<Self> {
        let start = async {
            let unreachable = |it| Error::unavailable("cannot connect to MySQL").with_source(it);
            let (stream, channel) = open_socket(settings).await.map_err(unreachable)?;
            Self::start_on(stream, channel, settings).await
        };
        match settings.connect_timeout {
            Some(timeout) => with_timeout(timeout, "MySQL", start).await,
            None => start.await,
        }
    }

    pub(super) async fn start_on(
        mut stream: PacketStream,
        mut channel: Channel,
        settings: &'a Settings,
    ) -> Result<Self> {
        let greeting = read_greeting(&mut stream).await?;
        let offered = greeting.capabilities();
        let has_tls = offered.contains(CapabilityFlags::CLIENT_SSL);
        let tls = &settings.tls;
        channel.is_encrypted = match tls.mode {
            SslMode::Disabled => false,
            // A socket needs no encryption, but only TLS can present a client certificate.
            SslMode::Preferred => has_tls && (!channel.is_socket || tls.has_client_certificate),
            _ if has_tls => true,
            _ => {
                return Err(Error::config(
                    "the URL requires TLS (SSL), but this MySQL server does not offer it; give the \
                     server a certificate, or make ssl-mode=PREFERRED the URL's only TLS option",
                ));
            }
        };

        let mut capabilities = NEEDED | (WANTED & offered);
        capabilities.set(CapabilityFlags::CLIENT_SSL, channel.is_encrypted);
        let has_database = settings.database.is_some();
        capabilities.set(CapabilityFlags::CLIENT_CONNECT_WITH_DB, has_database);
        if channel.is_encrypted {
            let collation = CollationId::UTF8MB4_GENERAL_CI as u8;
            let request = SslRequest::new(capabilities, MAX_PACKET_BYTES, collation);
            stream.send(&serialize(&request)).await?;
            stream = stream.into_tls(&tls.connector, &settings.host).await?;
        }
        Ok(Self {
            settings,
            stream,
            channel,
            greeting,
            capabilities,
        })
    }

    pub(crate) async fn log_in(mut self, credentials: &Credentials) -> Result<Client> {
        let user = credentials.user.as_deref().unwrap_or_default();
        let database = self.settings.database.as_deref();
        // A NUL ends either name in the packet.
        if user.contains('\0') || database.is_some_and(|name| name.contains('\0')) {
            return Err(Error::config(
                "the name of the MySQL user or database has a NUL character; remove it",
            ));
        }
        let password = credentials.password.as_deref().unwrap_or_default();
        let mut authenticator =
            Authenticator::new(self.settings, self.channel, password, &self.greeting);
        let (plugin, answer) = authenticator.first_answer()?;
        let has_plugins = (self.capabilities).contains(CapabilityFlags::CLIENT_PLUGIN_AUTH);
        let response = HandshakeResponse::new(
            Some(answer),
            UTF8MB4_VERSION,
            Some(user.as_bytes()),
            database.map(str::as_bytes),
            has_plugins.then(|| AuthPlugin::from_bytes(plugin.name().as_bytes())),
            self.capabilities,
            None,
            MAX_PACKET_BYTES,
        );
        self.stream.send(&serialize(&response)).await?;
        authenticator.finish(&mut self.stream).await?;
        let id = self.greeting.connection_id();
        Ok(Client::new(self.stream, self.channel, id))
    }
}

async fn open_socket(settings: &Settings) -> io::Result<(PacketStream, Channel)> {
    let mut channel = Channel::default();
    let stream = match &settings.socket {
        None => {
            let stream = TcpStream::connect((settings.host.as_str(), settings.port)).await?;
            stream.set_nodelay(true)?;
            SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
            channel.is_loopback = stream.peer_addr()?.ip().to_canonical().is_loopback();
            PacketStream::new(stream)
        }
        #[cfg(unix)]
        Some(path) => {
            channel.is_socket = true;
            PacketStream::new(tokio::net::UnixStream::connect(path).await?)
        }
        #[cfg(not(unix))]
        Some(_) => return Err(io::ErrorKind::Unsupported.into()),
    };
    Ok((stream, channel))
}

async fn read_greeting(stream: &mut PacketStream) -> Result<HandshakePacket<'static>> {
    let packet = stream.receive().await?;
    if packet.first() == Some(&ERR) {
        return Err(server_error(&packet));
    }
    parse_greeting(&packet).ok_or_else(|| {
        malformed("greeting").with_note("check that the URL has the port of its classic protocol")
    })
}

fn parse_greeting(packet: &[u8]) -> Option<HandshakePacket<'static>> {
    if packet.first() != Some(&PROTOCOL_VERSION) {
        return None;
    }
    // `mysql_common` computes with the nonce's length as an `i8`, which can overflow and panic. That
    // length is the 21st byte after the NUL that ends the server's version.
    let version_end = packet.iter().position(|&byte| byte == 0)?;
    i8::try_from(*packet.get(version_end + 21)?).ok()?;
    let greeting: HandshakePacket<'_> = ParseBuf(packet).parse(()).ok()?;
    (greeting.capabilities().contains(NEEDED)).then(|| greeting.into_owned())
}

fn serialize(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}
