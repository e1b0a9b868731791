//! Loopback ports that nobody else can be given.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

/// A port that is bound but not listening: it refuses connections, and the system hands it
/// to no other test.
pub struct ReservedPort {
    address: SocketAddr,
    socket: Option<TcpSocket>,
}

impl ReservedPort {
    pub fn any() -> Self {
        Self::bind(0).expect("bind a loopback port")
    }

    fn bind(port: u16) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
        Ok(Self {
            address: socket.local_addr()?,
            socket: Some(socket),
        })
    }

    /// A port for a server to listen on. Linux lets it do so beside the reservation, which then
    /// lasts through restarts. Elsewhere the port is let go, and the server may lose a race for it.
    pub fn for_server() -> Self {
        Self::any().shared()
    }

    /// A cluster node's port, and that of its bus, which Redis 6.2 always puts 10,000 higher.
    pub(crate) fn for_cluster_node() -> (Self, Self) {
        let pairs = (0..1000).find_map(|_| {
            let bus = Self::any();
            let port = Self::bind(bus.address.port().checked_sub(10_000)?).ok()?;
            Some((port.shared(), bus.shared()))
        });
        pairs.expect("find two free ports 10,000 apart")
    }

    fn shared(mut self) -> Self {
        match &self.socket {
            Some(socket) if cfg!(target_os = "linux") => {
                socket.set_reuseaddr(true).expect("set SO_REUSEADDR");
            }
            _ => self.socket = None,
        }
        self
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}
