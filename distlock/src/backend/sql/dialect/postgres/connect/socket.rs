//! Resolves a host, and opens a TCP or Unix socket to it.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};

use crate::backend::sql::dialect::postgres::config::{Host, Parameters};
use crate::types::error::{Error, Result};

pub(super) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(super) type Socket = Box<dyn Io>;

pub(crate) enum Address {
    Tcp(SocketAddr),
    /// The path of the socket. One that begins with `@` is in Linux's abstract namespace.
    Unix(String),
}

impl Address {
    pub(crate) fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Self::Unix(_) => true,
        }
    }
}

pub(super) async fn resolve(host: &Host) -> Result<Vec<Address>> {
    if host.is_socket() {
        return Ok(vec![Address::Unix(host.to_string())]);
    }
    if let Some(ip) = host.address {
        return Ok(vec![Address::Tcp((ip, host.port).into())]);
    }
    let found = lookup_host((host.name.as_str(), host.port)).await;
    Ok(found.map_err(network_error)?.map(Address::Tcp).collect())
}

pub(super) struct SocketOptions {
    /// It is `None` if keepalives are off.
    keepalive: Option<TcpKeepalive>,
    #[cfg_attr(
        not(target_os = "linux"),
        allow(dead_code, reason = "only Linux has it")
    )]
    user_timeout: Option<Duration>,
}

impl SocketOptions {
    pub(super) fn new(parameters: &Parameters, hosts: &[Host]) -> Result<Self> {
        // libpq applies it only to Unix sockets too.
        if parameters.get("requirepeer").is_some() && hosts.iter().any(Host::is_socket) {
            return Err(parameters.error(
                "requirepeer",
                "asks for a check of the server's account, which distlock lacks; remove it, and \
                 keep the socket in a directory to which only that account can write",
            ));
        }
        let seconds = |name| parameters.duration(name, Duration::from_secs(1));
        let mut keepalive = TcpKeepalive::new();
        if let Some(idle) = seconds("keepalives_idle")? {
            keepalive = keepalive.with_time(idle);
        }
        #[cfg(any(
            target_os = "linux",
            target_os = "macos",
            target_os = "freebsd",
            windows
        ))]
        if let Some(interval) = seconds("keepalives_interval")? {
            keepalive = keepalive.with_interval(interval);
        }
        #[cfg(any(target_os = "linux", target_os = "macos", target_os = "freebsd"))]
        if let Some(count @ 1..) = parameters.number("keepalives_count")? {
            keepalive = keepalive.with_retries(count);
        }
        Ok(Self {
            keepalive: (parameters.number("keepalives")? != Some(0)).then_some(keepalive),
            user_timeout: parameters.duration("tcp_user_timeout", Duration::from_millis(1))?,
        })
    }

    pub(super) async fn connect(&self, address: &Address) -> Result<Socket> {
        match address {
            Address::Tcp(address) => {
                let stream = TcpStream::connect(address).await.map_err(network_error)?;
                stream.set_nodelay(true).map_err(network_error)?;
                self.apply(&stream).map_err(|cause| match cause.kind() {
                    io::ErrorKind::InvalidInput => Error::config(
                        "the system refuses a keepalives_* option of the URL; lower its value",
                    ),
                    _ => network_error(cause),
                })?;
                Ok(Box::new(stream))
            }
            Address::Unix(path) => connect_unix(path).await.map_err(|cause| {
                network_error(cause).with_note("host= names the directory of the server's socket")
            }),
        }
    }

    fn apply(&self, stream: &TcpStream) -> io::Result<()> {
        let socket = SockRef::from(stream);
        #[cfg(target_os = "linux")]
        if self.user_timeout.is_some() {
            socket.set_tcp_user_timeout(self.user_timeout)?;
        }
        (self.keepalive.as_ref()).map_or(Ok(()), |it| socket.set_tcp_keepalive(it))
    }
}

#[cfg(unix)]
async fn connect_unix(path: &str) -> io::Result<Socket> {
    let in_namespace = path.strip_prefix('@').map(|name| format!("\0{name}"));
    let stream = tokio::net::UnixStream::connect(in_namespace.as_deref().unwrap_or(path)).await?;
    Ok(Box::new(stream))
}

#[cfg(not(unix))]
async fn connect_unix(_: &str) -> io::Result<Socket> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(super) fn network_error(cause: io::Error) -> Error {
    Error::unavailable("PostgreSQL: error connecting to server").with_source(cause)
}
