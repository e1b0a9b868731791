//! A TCP proxy that injects network faults: it delays bytes, drops them or closes connections.
//!
//! It runs on its own thread, so that it keeps working while a test blocks or drops its runtime. A
//! test changes the `State`, which is in a `watch` channel, and each connection waits on that
//! channel until the state lets it go on.
//!
//! Like TCP, the proxy never loses bytes from the middle of a stream. Once a connection has dropped
//! some bytes, it drops all later ones too.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::runtime::Flavor;
use crate::wait::eventually;

/// A fault that is applied once, to the first request that contains a given text. See
/// [`Proxy::fault_on_request`]. Connections other than that request's are not affected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestFault {
    /// The connection is closed before the server sees the request.
    LoseRequest,
    /// The server acts on the request, and the connection is closed before the reply is passed on.
    LoseReply,
    /// The server acts on the request, and no reply on its connection is passed on from then on.
    WithholdReplies,
    /// The request and all later ones on its connection are held until [`Proxy::heal`]. They are
    /// then delivered even if the client has closed the connection.
    Stall,
    /// The server gets only the bytes before the text, and new connections are refused.
    Truncate,
    /// The server gets these bytes in place of the text, which must be as long.
    Replace(&'static [u8]),
}

#[derive(Default)]
struct State {
    /// Where new connections go, if [`Proxy::point_to`] has replaced the original server.
    server: Option<SocketAddr>,
    delay: Duration,
    holding_replies: bool,
    /// Replies are held on the connections that have subscribed.
    holding_messages: bool,
    holding_requests: bool,
    /// Requests are held, except on a connection that [`RequestFault::Stall`] has caught.
    holding_unstalled: bool,
    /// The connection that [`RequestFault::Stall`] catches is held.
    stalling: bool,
    refusing: bool,
    /// A connection is closed when a request contains this.
    refused_text: Option<Vec<u8>>,
    /// Connections are numbered from 0 as they are accepted.
    accepted: u64,
    /// Connections with a lower number are closed.
    cut_below: u64,
    /// Connections with a lower number drop everything.
    silent_below: u64,
    /// The text to look for and the fault to apply, until a request has matched.
    pending_fault: Option<(Vec<u8>, RequestFault)>,
    /// A port in a reply, and the one to put in its place.
    translations: Vec<[String; 2]>,
    /// The local ports of the open connections to the server.
    client_ports: Vec<u16>,
    stopped: bool,
}

type Shared = Arc<watch::Sender<State>>;

/// A proxy for one server, on a loopback port of its own. It is closed on drop.
pub struct Proxy {
    address: SocketAddr,
    state: Shared,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    pub fn start(server: SocketAddr) -> Self {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("bind");
        listener.set_nonblocking(true).expect("set non-blocking");
        let address = listener.local_addr().expect("a bound address");
        let state = Shared::default();
        let shared = Arc::clone(&state);
        let thread = std::thread::spawn(move || {
            let runtime = Flavor::CurrentThread.runtime();
            runtime.block_on(serve(listener, server, shared));
        });
        Self {
            address,
            state,
            thread: Some(thread),
        }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Sends new connections to another server, as a changed DNS name would. Open ones stay.
    pub fn point_to(&self, server: SocketAddr) {
        self.state.send_modify(|state| state.server = Some(server));
    }

    /// Rewrites the ports in replies of Redis, from the first of each pair to the second. A client
    /// that discovers servers through a Sentinel or a cluster then connects to their proxies.
    pub fn translate_ports(&self, ports: &[(u16, u16)]) {
        let texts = ports
            .iter()
            .map(|(from, to)| [from, to].map(u16::to_string));
        let texts = Vec::from_iter(texts);
        let fit = texts.iter().all(|[from, to]| from.len() == to.len());
        assert!(fit, "the ports differ in length: {ports:?}");
        self.state.send_modify(|state| state.translations = texts);
    }

    /// The ports from which the server sees the open connections come.
    pub fn client_ports(&self) -> Vec<u16> {
        self.state.borrow().client_ports.clone()
    }

    /// Delays each read by this long, in both directions.
    pub fn delay(&self, delay: Duration) {
        self.state.send_modify(|state| state.delay = delay);
    }

    /// Holds what clients send, until [`heal`](Self::heal).
    pub fn hold_requests(&self) {
        self.state.send_modify(|s| s.holding_requests = true);
    }

    /// Holds what the server sends, until [`heal`](Self::heal).
    pub fn hold_replies(&self) {
        self.state.send_modify(|s| s.holding_replies = true);
    }

    /// Holds what Redis sends on each RESP2 connection that has subscribed, until [`heal`](Self::heal).
    pub fn hold_messages(&self) {
        self.state.send_modify(|s| s.holding_messages = true);
    }

    /// The open connections drop everything from now on, without closing. New ones work.
    pub fn silence(&self) {
        self.state.send_modify(|s| s.silent_below = s.accepted);
    }

    /// Closes the open connections. New ones work.
    pub fn cut(&self) {
        self.state.send_modify(|s| s.cut_below = s.accepted);
    }

    /// Closes the open connections, and new ones until [`heal`](Self::heal).
    pub fn refuse(&self) {
        self.state.send_modify(|state| {
            state.refusing = true;
            state.cut_below = state.accepted;
        });
    }

    /// Closes the open connections. Until [`heal`](Self::heal), it also closes each new one on which a
    /// request contains `text`.
    pub fn refuse_requests_with(&self, text: &str) {
        self.state.send_modify(|state| {
            state.refused_text = Some(text.into());
            state.cut_below = state.accepted;
        });
    }

    /// Applies `fault` to the next request that contains `text`, which must arrive in one read.
    pub fn fault_on_request(&self, text: &str, fault: RequestFault) {
        self.state.send_modify(|state| {
            state.pending_fault = Some((text.into(), fault));
            state.stalling = fault == RequestFault::Stall;
        });
    }

    /// Waits until the fault has been applied, and panics if it never is. A test that calls
    /// `fault_on_request` should call this too, or it would also pass if the text never appeared.
    pub async fn wait_for_fault(&self) {
        eventually("a request gets the fault", async || {
            self.state.borrow().pending_fault.is_none()
        })
        .await;
    }

    /// Lets the connection that [`RequestFault::Stall`] caught go on, and holds the requests of every
    /// other connection until [`heal`](Self::heal).
    pub fn resume_only_stalled(&self) {
        self.state.send_modify(|state| {
            state.stalling = false;
            state.holding_unstalled = true;
        });
    }

    /// Delivers what was held, and stops delaying and refusing.
    pub fn heal(&self) {
        self.state.send_modify(|state| {
            state.delay = Duration::ZERO;
            state.holding_replies = false;
            state.holding_messages = false;
            state.holding_requests = false;
            state.holding_unstalled = false;
            state.stalling = false;
            state.refusing = false;
            state.refused_text = None;
        });
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.send_modify(|state| state.stopped = true);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

async fn until(state: &Shared, condition: impl FnMut(&State) -> bool) {
    let _ = state.subscribe().wait_for(condition).await;
}

async fn serve(listener: std::net::TcpListener, server: SocketAddr, state: Shared) {
    let listener = TcpListener::from_std(listener).expect("register the listener");
    loop {
        let client = tokio::select! {
            Ok((client, _)) = listener.accept() => client,
            () = until(&state, |state| state.stopped) => return,
        };
        let mut number = None;
        state.send_modify(|state| {
            number = (!state.refusing).then_some(state.accepted);
            state.accepted += 1;
        });
        if let Some(number) = number {
            let connection = Connection {
                number,
                state: Arc::clone(&state),
                losing_reply: AtomicBool::new(false),
                withholding_replies: AtomicBool::new(false),
            };
            let server = state.borrow().server.unwrap_or(server);
            tokio::spawn(connection.relay(client, server));
        }
    }
}

/// One client's connection. An error from either direction closes both.
struct Connection {
    number: u64,
    state: Shared,
    losing_reply: AtomicBool,
    withholding_replies: AtomicBool,
}

impl Connection {
    async fn relay(self, mut client: TcpStream, server: SocketAddr) -> io::Result<()> {
        let mut server = TcpStream::connect(server).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let port = server.local_addr()?.port();
        self.state.send_modify(|s| s.client_ports.push(port));
        let (from_client, to_client) = client.split();
        let (from_server, to_server) = server.split();
        let both = async {
            tokio::try_join!(
                self.requests(from_client, to_server),
                self.replies(from_server, to_client)
            )
        };
        let result = tokio::select! {
            biased;
            () = until(&self.state, |state| self.number < state.cut_below) => Ok(()),
            result = both => result.map(drop),
        };
        (self.state).send_modify(|state| state.client_ports.retain(|&open| open != port));
        result
    }

    async fn requests(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
        let mut was_stalled = false;
        while let Some(mut bytes) = read(&mut from).await? {
            let has = |text: &Vec<u8>| bytes.windows(text.len()).any(|part| part == text);
            if self.state.borrow().refused_text.as_ref().is_some_and(has) {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            match self.take_fault(&bytes) {
                Some((RequestFault::LoseRequest, _)) => {
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
                Some((RequestFault::LoseReply, _)) => self.losing_reply.store(true, SeqCst),
                Some((RequestFault::WithholdReplies, _)) => {
                    self.withholding_replies.store(true, SeqCst);
                }
                Some((RequestFault::Stall, _)) => {
                    was_stalled = true;
                    until(&self.state, |state| !state.stalling).await;
                }
                Some((RequestFault::Truncate, at)) => {
                    self.state.send_modify(|state| state.refusing = true);
                    self.forward(&bytes[..at], &mut to).await?;
                    return std::future::pending().await;
                }
                Some((RequestFault::Replace(other), at)) => {
                    bytes[at..at + other.len()].copy_from_slice(other);
                }
                None => {}
            }
            let is_held = |s: &State| s.holding_requests || (s.holding_unstalled && !was_stalled);
            until(&self.state, |state| !is_held(state)).await;
            self.forward(&bytes, &mut to).await?;
        }
        to.shutdown().await
    }

    async fn replies(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
        let mut has_subscribed = false;
        while let Some(mut bytes) = read(&mut from).await? {
            translate(&mut bytes, &self.state.borrow().translations);
            if self.losing_reply.load(SeqCst) {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            if self.withholding_replies.load(SeqCst) {
                continue;
            }
            let is_held = |s: &State| s.holding_replies || (s.holding_messages && has_subscribed);
            until(&self.state, |state| !is_held(state)).await;
            has_subscribed |= bytes.starts_with(b"*3\r\n$9\r\nsubscribe");
            self.forward(&bytes, &mut to).await?;
        }
        to.shutdown().await
    }

    async fn forward(&self, bytes: &[u8], to: &mut WriteHalf<'_>) -> io::Result<()> {
        let delay = self.state.borrow().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        if self.number < self.state.borrow().silent_below {
            return Ok(());
        }
        to.write_all(bytes).await
    }

    /// If `request` contains the text of the pending fault, removes that and returns it, with the offset
    /// of the text.
    fn take_fault(&self, request: &[u8]) -> Option<(RequestFault, usize)> {
        let (mut matched, mut at) = (None, None);
        self.state.send_if_modified(|state| {
            matched = state.pending_fault.take_if(|(text, _)| {
                at = request.windows(text.len()).position(|part| part == text);
                at.is_some()
            });
            false
        });
        matched.map(|(_, fault)| fault).zip(at)
    }
}

/// Replaces the ports in a reply. A port is either a whole line, or the end of a line after a
/// colon, as in a RESP integer or in the address of a redirection.
fn translate(reply: &mut [u8], translations: &[[String; 2]]) {
    if translations.is_empty() {
        return;
    }
    for line in reply.split_mut(|&byte| byte == b'\r') {
        let start = line.iter().rposition(|byte| matches!(byte, b':' | b'\n'));
        let port = &mut line[start.map_or(0, |at| at + 1)..];
        if let Some([_, to]) = translations
            .iter()
            .find(|[from, _]| from.as_bytes() == port)
        {
            port.copy_from_slice(to.as_bytes());
        }
    }
}

async fn read(from: &mut ReadHalf<'_>) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = Vec::with_capacity(64 * 1024);
    let count = from.read_buf(&mut bytes).await?;
    Ok((count > 0).then_some(bytes))
}
