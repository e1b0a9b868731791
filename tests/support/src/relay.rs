//! A proxy that lets a test rewrite the requests to a server.

use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

/// Runs `forward` on each connection, with the client's end and the server's. Replies pass
/// unchanged.
pub fn start(
    server: SocketAddr,
    forward: impl Fn(&TcpStream, &TcpStream) -> io::Result<()> + Clone + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let forward = forward.clone();
            std::thread::spawn(move || serve(&client, server, forward));
        }
    });
    address
}

fn serve(
    client: &TcpStream,
    server: SocketAddr,
    forward: impl Fn(&TcpStream, &TcpStream) -> io::Result<()>,
) -> io::Result<()> {
    let server = TcpStream::connect(server)?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _ = io::copy(&mut &server, &mut &*client);
            let _ = client.shutdown(Shutdown::Both);
        });
        let forwarded = forward(client, &server);
        server.shutdown(Shutdown::Both).and(forwarded)
    })
}

/// Reads a header of four bytes, and a body of the length that it gives.
pub fn packet(
    mut stream: &TcpStream,
    length: fn([u8; 4]) -> u32,
) -> io::Result<([u8; 4], Vec<u8>)> {
    let mut header = [0; 4];
    stream.read_exact(&mut header)?;
    let mut body = vec![0; length(header) as usize];
    stream.read_exact(&mut body)?;
    Ok((header, body))
}
