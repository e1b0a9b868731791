//! One HTTP/2 connection to one member, and the token of its login.
//!
//! A connection is never repaired. Once it has failed, or its token has expired, it is *retired*: the
//! requests that are in flight go on, its watches end, and the client opens another.
//!
//! Every request asks the member to refuse it while it has no leader. Such a member would otherwise let
//! a request wait for seconds, and would keep a watch open without sending it anything.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::Stream;
use futures_util::future::BoxFuture;
use http::uri::PathAndQuery;
use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tonic::body::Body;
use tonic::client::{Grpc, GrpcService};
use tonic::metadata::AsciiMetadataValue;
use tonic::{Request, Status, Streaming};
use tonic_prost::ProstCodec;

use super::failure::{Cause, Failure};
use crate::backend::etcd::config::{Config, Endpoint};
use crate::backend::etcd::proto::{
    AuthenticateRequest, RangeRequest, Rpc, WATCH_PATH, WatchRequest, WatchResponse,
};
use crate::types::error::{Error, ErrorKind, Result};

/// The kernel probes an idle connection this often, so that a firewall does not forget it.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// The limit of etcd's own client. A lock's directory is read in one reply, however large it is.
const MAX_REPLY_BYTES: usize = i32::MAX as usize;

pub(in crate::backend::etcd) struct Connection {
    config: Arc<Config>,
    /// The position of its member among the URL's endpoints.
    pub(super) index: usize,
    transport: Transport,
    token: Option<AsciiMetadataValue>,
    /// When the first request after the latest reply was sent.
    unanswered_since: Mutex<Option<Instant>>,
    last_reply: Mutex<Instant>,
    is_retired: watch::Sender<bool>,
}

impl Connection {
    /// Connects to a member, and checks that it is in touch with a majority. It has no timeout.
    pub(in crate::backend::etcd) async fn open(config: Arc<Config>, index: usize) -> Result<Self> {
        let endpoint = &config.endpoints[index];
        let transport = Transport::open(&config, endpoint).await.map_err(|cause| {
            let error = Error::unavailable(format!("cannot connect to {endpoint}"));
            // This is how rustls reports a certificate that we do not accept.
            match cause.kind() {
                io::ErrorKind::InvalidData => error.with_kind(ErrorKind::Config),
                _ => error,
            }
            .with_source(cause)
        })?;
        let connection = Self {
            config,
            index,
            transport,
            token: None,
            unanswered_since: Mutex::default(),
            last_reply: Mutex::new(Instant::now()),
            is_retired: watch::Sender::new(false),
        };
        // A read is linearizable, and etcd checks the login only after it has asked the majority.
        let read = RangeRequest {
            key: "distlock".into(),
            ..Default::default()
        };
        match connection.call(read).await {
            Err(it) if matches!(it.cause, Cause::NotServing | Cause::Unknown) => {
                Err(connection.explain_first_failure(it.error).await)
            }
            _ => Ok(connection),
        }
    }

    /// Finds out whether the first request failed because the two sides disagree about TLS.
    async fn explain_first_failure(&self, error: Error) -> Error {
        let endpoint = &self.config.endpoints[self.index];
        if error.to_string().contains("etcdserver:") {
            return error;
        }
        let Some(tls) = &self.config.tls else {
            return error.with_note("if it uses TLS, write etcds:// in place of etcd://");
        };
        // A server refuses a client's certificate only after the handshake, and its alert is lost if we
        // have written anything by then. So this connects again, and only reads.
        let read = async {
            let mut stream = tls.connect(&endpoint.host, dial(endpoint).await?).await?;
            stream.read_u8().await
        };
        match tokio::time::timeout(self.config.request_timeout / 2, read).await {
            Ok(Err(alert)) if alert.kind() == io::ErrorKind::InvalidData => {
                Error::config(format!("{endpoint} refuses this client"))
                    .with_source(alert)
                    .with_note("set cert= and key= to a certificate that it trusts")
            }
            _ => error,
        }
    }

    /// Gets a token for the user, if there is one.
    pub(in crate::backend::etcd) async fn log_in(&mut self) -> Result<()> {
        let login = &self.config.login;
        let credentials = login.credentials().await?;
        let request = match (credentials.user, credentials.password) {
            (None, None) => return Ok(()),
            (Some(name), Some(password)) => AuthenticateRequest { name, password },
            _ => {
                return Err(Error::config(
                    "a login to etcd needs both a user and a password, as in \
                     etcd://user:password@host",
                ));
            }
        };
        let token = match self.call(request).await {
            Ok(reply) => reply.token,
            // As with etcd's own client, a login can be set up before the server demands it.
            Err(it) if it.error.to_string().contains("is not enabled") => return Ok(()),
            Err(it) => return Err(login.refused(it.error)),
        };
        let unusable = |_| Error::unavailable("etcd sent a token that cannot be sent back");
        let mut token = AsciiMetadataValue::try_from(token).map_err(unusable)?;
        token.set_sensitive(true);
        self.token = Some(token);
        login.accepted();
        Ok(())
    }

    pub(in crate::backend::etcd) fn is_logged_in(&self) -> bool {
        self.token.is_some()
    }

    /// Sends a request once. It has no timeout.
    pub(in crate::backend::etcd) async fn call<R: Rpc>(
        &self,
        request: R,
    ) -> Result<R::Reply, Failure> {
        self.expect_reply();
        let (mut grpc, path) = (self.grpc(), PathAndQuery::from_static(R::PATH));
        let reply = grpc.unary(self.request(request), path, ProstCodec::default());
        let reply = reply.await.map_err(|status| self.failure(&status));
        self.note_reply();
        Ok(reply?.into_inner())
    }

    /// Opens a stream of watches. etcd answers only once `requests` has yielded its first.
    pub(super) async fn watch(
        &self,
        requests: impl Stream<Item = WatchRequest> + Send + 'static,
    ) -> Result<Streaming<WatchResponse>, Failure> {
        let (mut grpc, path) = (self.grpc(), PathAndQuery::from_static(WATCH_PATH));
        let reply = grpc.streaming(self.request(requests), path, ProstCodec::default());
        Ok((reply.await.map_err(|status| self.failure(&status))?).into_inner())
    }

    fn grpc(&self) -> Grpc<Transport> {
        let origin = self.config.endpoints[self.index].origin.clone();
        Grpc::with_origin(self.transport.clone(), origin).max_decoding_message_size(MAX_REPLY_BYTES)
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        let metadata = request.metadata_mut();
        metadata.insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = &self.token {
            metadata.insert("token", token.clone());
        }
        request
    }

    pub(super) fn failure(&self, status: &Status) -> Failure {
        Failure::new(&self.config.endpoints[self.index], status)
    }

    pub(super) fn expect_reply(&self) {
        (self.unanswered_since.lock()).get_or_insert_with(Instant::now);
    }

    pub(super) fn note_reply(&self) {
        *self.unanswered_since.lock() = None;
        *self.last_reply.lock() = Instant::now();
    }

    /// Notes that a request has timed out. It has then been unanswered since the latest reply, even if
    /// that was the reply to another request.
    pub(super) fn note_timeout(&self) {
        let last_reply = *self.last_reply.lock();
        self.unanswered_since.lock().get_or_insert(last_reply);
    }

    /// Whether a request was sent at least `time` ago, and no reply of any kind has come since.
    pub(super) fn is_silent_for(&self, time: Duration) -> bool {
        (self.unanswered_since.lock()).is_some_and(|since| since.elapsed() >= time)
    }

    pub(super) fn retire(&self) {
        self.is_retired.send_replace(true);
    }

    pub(super) fn is_usable(&self) -> bool {
        !*self.is_retired.borrow() && !self.transport.0.is_closed()
    }

    pub(super) async fn retired(&self) {
        let _ = self.is_retired.subscribe().wait_for(|&it| it).await;
    }
}

async fn dial(endpoint: &Endpoint) -> io::Result<TcpStream> {
    let socket = TcpStream::connect((&*endpoint.host, endpoint.port)).await?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(socket)
}

/// tonic's own `Channel` reconnects by itself, and so would hide which member a request goes to.
#[derive(Clone)]
struct Transport(SendRequest<Body>);

impl Transport {
    async fn open(config: &Config, endpoint: &Endpoint) -> io::Result<Self> {
        let socket = dial(endpoint).await?;
        match &config.tls {
            Some(tls) => Self::start(tls.connect(&endpoint.host, socket).await?).await,
            None => Self::start(socket).await,
        }
    }

    /// The connection closes once every clone and every request has been dropped.
    async fn start(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<Self> {
        let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(io));
        let (sender, driver) = handshake.await.map_err(io::Error::other)?;
        tokio::spawn(driver);
        Ok(Self(sender))
    }
}

impl GrpcService<Body> for Transport {
    type ResponseBody = Incoming;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<http::Response<Incoming>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}
