//! A TCP proxy that adds a delay to each round trip.
//!
//! It delays only the replies. Clients interact only through the server, so this has the same
//! effect as half the delay in each direction, and needs half the wake-ups. It sleeps on a thread
//! because tokio's timer has a resolution of a whole millisecond.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::stats::median;

struct Reply {
    arrived: Instant,
    client: Arc<TcpStream>,
    bytes: Vec<u8>,
}

/// The proxy's threads run until the process exits.
pub struct Proxy {
    pub address: SocketAddr,
}

impl Proxy {
    pub fn start(server: SocketAddr, delay: Duration) -> Result<Self> {
        let added_micros = delay.as_secs_f64() * 1e6;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        let hold_micros = Arc::new(AtomicU64::new(added_micros as u64));

        // All replies have the same delay, so they become due in the order of their arrival.
        let (queue, replies) = mpsc::channel::<Reply>();
        let hold = hold_micros.clone();
        thread::spawn(move || {
            for reply in replies {
                let hold = Duration::from_micros(hold.load(Relaxed));
                thread::sleep(hold.saturating_sub(reply.arrived.elapsed()));
                let _ = (&*reply.client).write_all(&reply.bytes);
            }
        });
        thread::spawn(move || {
            for client in listener.incoming() {
                if let Err(error) = client.and_then(|client| relay(client, server, queue.clone())) {
                    eprintln!("the proxy dropped a connection: {error}");
                }
            }
        });

        // Shorten the delay by what the extra hop and the sleep's overshoot already add.
        let excess = round_trip_micros(address)? - round_trip_micros(server)? - added_micros;
        let hold = (added_micros - excess).clamp(added_micros / 2.0, added_micros);
        hold_micros.store(hold as u64, Relaxed);
        Ok(Self { address })
    }
}

/// Forwards a client's requests at once, and puts the server's replies on `queue`.
fn relay(client: TcpStream, server: SocketAddr, queue: Sender<Reply>) -> io::Result<()> {
    let server = TcpStream::connect(server)?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (client, server) = (Arc::new(client), Arc::new(server));
    let (from, to) = (client.clone(), server.clone());
    thread::spawn(move || {
        let _ = io::copy(&mut &*from, &mut &*to);
        to.shutdown(Shutdown::Both)
    });
    thread::spawn(move || {
        let mut buffer = [0; 16 * 1024];
        while let Ok(count @ 1..) = (&*server).read(&mut buffer) {
            let _ = queue.send(Reply {
                arrived: Instant::now(),
                client: client.clone(),
                bytes: buffer[..count].to_vec(),
            });
        }
    });
    Ok(())
}

/// The median time of a PING.
pub fn round_trip_micros(address: SocketAddr) -> Result<f64> {
    let mut connection = redis::Client::open(format!("redis://{address}"))?.get_connection()?;
    let mut times = Vec::new();
    for _ in 0..200 {
        let sent = Instant::now();
        redis::cmd("PING").exec(&mut connection)?;
        times.push(sent.elapsed().as_secs_f64() * 1e6);
    }
    Ok(median(times))
}
