//! Loopback ports that nobody else can be given.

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
        let socket = TcpSocket::new_v4().expect("open a socket");
        socket
            .bind((Ipv4Addr::LOCALHOST, 0).into())
            .expect("bind a loopback port");
        Self {
            address: socket.local_addr().expect("a bound address"),
            socket: Some(socket),
        }
    }

    /// A port for a server to listen on. Linux lets it do so beside the reservation, which then
    /// lasts through restarts. Elsewhere the port is let go, and the server may lose a race for it.
    pub fn for_server() -> Self {
        let mut port = Self::any();
        match &port.socket {
            Some(socket) if cfg!(target_os = "linux") => {
                socket.set_reuseaddr(true).expect("set SO_REUSEADDR");
            }
            _ => port.socket = None,
        }
        port
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}
