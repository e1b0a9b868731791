//! A `Locker`'s sessions. A crashed holder's node lasts as long as its session does, so a lock goes
//! to the session with the longest timeout within its `ttl`.
//!
//! The server ends a session in one transaction that lists all its ephemeral paths, and does not
//! survive one above `jute.maxbuffer` (ZOOKEEPER-4306). So room for a path is reserved before it is
//! created, and when a session is full, another is opened with the same timeout.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use zookeeper_client::{Acls, Client, CreateMode, CreateOptions};

use crate::backend::url::{StoreUrl, decode};
use crate::runtime::timeout;
use crate::types::error::{Error, ErrorKind, Result};

pub(super) const STORE: &str = "ZooKeeper";

/// The timeouts that are asked for, in seconds. The server may grant others.
const TIMEOUTS: [u64; 7] = [1, 2, 5, 10, 20, 30, 60];

/// The bytes that one session's paths may take: three quarters of the default `jute.maxbuffer`.
const CAPACITY: u32 = 768 * 1024;
/// What the transaction has for a path beside its text: a length, and the sequence number.
const PATH_OVERHEAD: usize = 4 + 11;
/// How often an extra session is checked, and closed if it has no node.
const IDLE_CHECK: Duration = Duration::from_secs(5);

struct Session {
    client: Client,
    /// A permit for each free byte of its capacity.
    room: Arc<Semaphore>,
}

/// The sessions that have one timeout.
#[derive(Default)]
struct Group {
    first: Option<Arc<Session>>,
    extra: Vec<Weak<Session>>,
}

/// Room for one ephemeral node in a session. It must outlive the node.
pub(super) struct Reservation {
    session: Arc<Session>,
    bytes: parking_lot::Mutex<Option<OwnedSemaphorePermit>>,
}

impl Reservation {
    fn new(session: Arc<Session>, bytes: u32) -> Option<Self> {
        let bytes = session.room.clone().try_acquire_many_owned(bytes).ok()?;
        session.is_open().then(|| Self {
            session,
            bytes: Some(bytes).into(),
        })
    }

    pub(super) fn client(&self) -> &Client {
        &self.session.client
    }

    /// Leaves the room taken for as long as the session lasts.
    pub(super) fn keep(&self) {
        if let Some(bytes) = self.bytes.lock().take() {
            bytes.forget();
        }
    }
}

impl Session {
    fn is_open(&self) -> bool {
        !self.client.state().is_terminated()
    }

    /// Keeps an extra session open between locks that follow each other closely.
    async fn close_when_idle(self: Arc<Self>) {
        while Arc::strong_count(&self) > 1 {
            tokio::time::sleep(IDLE_CHECK).await;
        }
    }
}

pub(super) struct Sessions {
    hosts: String,
    /// The node under which the locks are.
    pub(super) root: String,
    /// In the name of each child that they create.
    pub(super) id: String,
    /// `user:password`, for the `digest` scheme.
    login: Option<String>,
    serial: AtomicU64,
    patience: Duration,
    groups: [Mutex<Group>; TIMEOUTS.len()],
}

impl Sessions {
    pub(super) fn new(store_url: &StoreUrl, patience: Duration) -> Result<Self> {
        let host = |url: &url::Url| {
            let name = url
                .host_str()
                .ok_or_else(|| Error::config("the URL names no host"))?;
            Ok(format!("{name}:{}", url.port().unwrap_or(2181)))
        };
        let hosts = store_url
            .hosts
            .iter()
            .map(host)
            .collect::<Result<Vec<_>>>()?;
        let root = decode(store_url.url.path().trim_matches('/'))?;
        let (user, password) = store_url.login()?;
        Ok(Self {
            hosts: hosts.join(","),
            root: format!("/{}", if root.is_empty() { "distlock" } else { &root }),
            id: uuid::Uuid::new_v4().simple().to_string(),
            serial: AtomicU64::new(0),
            login: user.map(|user| format!("{user}:{}", password.unwrap_or_default())),
            patience,
            groups: Default::default(),
        })
    }

    /// Finds room for a sequential node whose path starts with `path`. It must run on the library's
    /// thread, which then drives the session.
    pub(super) async fn reserve(&self, ttl: Duration, path: &str) -> Result<Reservation> {
        let too_long = || Error::config("the ZooKeeper root's path is too long");
        let bytes = u32::try_from(path.len() + PATH_OVERHEAD).ok();
        let bytes = bytes.filter(|&it| it <= CAPACITY).ok_or_else(too_long)?;
        let index = timeout_index(ttl);
        let mut group = self.groups[index].lock().await;
        let first = self.first(&mut group, index).await?;
        let extra = group.extra.iter().filter_map(Weak::upgrade);
        let mut sessions = std::iter::once(first).chain(extra);
        if let Some(reservation) = sessions.find_map(|it| Reservation::new(it, bytes)) {
            return Ok(reservation);
        }

        let session = self.open(index).await.map_err(|cause| {
            let message = "the open sessions are full of locks, and no other can be opened \
                           (the server's maxClientCnxns may be reached)";
            Error::new(cause.kind(), message).with_source(cause)
        })?;
        group.extra.retain(|it| it.strong_count() > 0);
        group.extra.push(Arc::downgrade(&session));
        tokio::spawn(session.clone().close_when_idle());
        Reservation::new(session, bytes)
            .ok_or_else(|| failed(zookeeper_client::Error::SessionExpired))
    }

    async fn first(&self, group: &mut Group, index: usize) -> Result<Arc<Session>> {
        match group.first.as_ref().filter(|it| it.is_open()) {
            Some(session) => Ok(session.clone()),
            None => Ok(group.first.insert(self.open(index).await?).clone()),
        }
    }

    async fn open(&self, index: usize) -> Result<Arc<Session>> {
        let timeout = Duration::from_secs(TIMEOUTS[index]);
        let mut connector = Client::connector()
            .with_session_timeout(timeout)
            // So that a silent host leaves time for the next.
            .with_connection_timeout((self.patience / 2).min(timeout * 2 / 5))
            .with_fail_eagerly();
        if let Some(login) = &self.login {
            connector = connector.with_auth("digest", login.as_bytes());
        }
        let client = connector.connect(&self.hosts).await.map_err(failed)?;
        let room = Arc::new(Semaphore::new(CAPACITY as usize));
        Ok(Arc::new(Session { client, room }))
    }

    /// A name that no other child has.
    pub(super) fn next_ticket(&self) -> String {
        format!(
            "{}.{}",
            self.id,
            self.serial.fetch_add(1, Ordering::Relaxed)
        )
    }

    /// A session for what takes no lock. It too must be asked for on the library's thread.
    pub(super) async fn any(&self) -> Result<Client> {
        let index = timeout_index(Duration::from_secs(30));
        let mut group = self.groups[index].lock().await;
        Ok(self.first(&mut group, index).await?.client.clone())
    }

    /// With a login, only that user may touch what is created.
    pub(super) fn options(&self, mode: CreateMode) -> CreateOptions<'static> {
        mode.with_acls(match self.login {
            Some(_) => Acls::creator_all(),
            None => Acls::anyone_all(),
        })
    }

    pub(super) async fn make_root(&self, client: &Client) -> Result<()> {
        let options = self.options(CreateMode::Persistent);
        client.mkdir(&self.root, &options).await.map_err(failed)
    }

    pub(super) async fn in_time<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        timeout::with_timeout(self.patience, STORE, request).await
    }
}

fn timeout_index(ttl: Duration) -> usize {
    let fits = |&seconds: &u64| seconds <= ttl.as_secs();
    TIMEOUTS.iter().rposition(fits).unwrap_or(0)
}

pub(super) fn failed(cause: impl Into<zookeeper_client::Error>) -> Error {
    use zookeeper_client::Error::{AuthFailed, BadArguments, InvalidAcl, NoAuth};
    let cause = cause.into();
    let kind = match cause {
        AuthFailed | BadArguments(_) | InvalidAcl | NoAuth => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, STORE).with_source(cause)
}
