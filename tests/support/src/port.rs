//! Loopback ports that are reserved, so that tests which run at once do not share one.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

/// A port that is bound but not listening. It refuses connections, and the operating system
/// assigns it to nobody else.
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

    /// Reserves a port for a server to listen on.
    ///
    /// Linux lets the server bind it while it is reserved, so it stays reserved while the server
    /// restarts. On other systems the reservation ends here, and another program may take the port.
    pub fn for_server() -> Self {
        Self::any().shared()
    }

    /// Reserves a cluster node's port and its bus port, which Redis 6.2 always puts 10,000 higher.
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
