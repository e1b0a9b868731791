//! The ZooKeeper sessions of one `Locker`, and the choice of a session for each child.
//!
//! # Algorithm
//!
//! A crashed holder's child lasts until its session times out, and a session has only one timeout.
//! So there is a group of sessions for each of a few timeouts. A child goes to the group with the
//! longest timeout that is within its `ttl`, or to the shortest if none is.
//!
//! The server ends a session with one transaction that lists the paths of all its ephemeral nodes.
//! If that is larger than `jute.maxbuffer`, the server itself fails (ZOOKEEPER-4306). So the bytes
//! of a path are reserved in a session before the child is created. When every session of a group
//! is full, an extra one is opened, and it is closed again when it is no longer used.
//!
//! # Invariants
//!
//! - The paths that are reserved in one session never add up to more than [`SESSION_CAPACITY`].
//! - A session is not closed from our side while it has a [`Reservation`].
//! - Sessions are opened on the background thread. The client spawns its task on the runtime that
//!   opens it, and the heartbeats must go on when an application's runtime is blocked or gone.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use zookeeper_client::{Acl, Acls, Client, CreateMode};

use crate::backend::login::Login;
use crate::backend::timeout;
use crate::backend::url::StoreUrl;
use crate::types::credentials::{Credentials, Provider};
use crate::types::error::{Error, ErrorKind, Result};

/// The store's name in error messages.
pub(super) const STORE: &str = "ZooKeeper";

/// The session timeout that each group requests, in seconds. The server may grant a different one.
const SESSION_TIMEOUTS: [u64; 7] = [1, 2, 5, 10, 20, 30, 60];

/// The timeout of the session for `status` and the like. Locks with the default `ttl` use it too.
pub(super) const ADMIN_TIMEOUT: Duration = Duration::from_secs(30);

/// The bytes that one session's paths may take: three quarters of the default `jute.maxbuffer`.
const SESSION_CAPACITY: u32 = 768 * 1024;

/// The bytes that a path takes in that transaction in addition to the part that we name: its length
/// field and its sequence number.
const PATH_OVERHEAD: usize = 4 + 11;

/// How often an extra session is checked. It is closed if it has no reservation.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(5);

struct Session {
    client: Client,
    /// Has one permit for each byte of [`SESSION_CAPACITY`] that is not reserved.
    free_bytes: Arc<Semaphore>,
}

/// The sessions that requested the same timeout. The group's mutex protects both fields.
#[derive(Default)]
struct SessionGroup {
    /// It stays open while it is idle, and is replaced when it has ended.
    first: Option<Arc<Session>>,
    /// These are kept open by their reservations and by [`Session::close_when_idle`].
    extra: Vec<Weak<Session>>,
}

/// Room for one child's path in a session. It must not be dropped while the child exists.
pub(super) struct Reservation {
    session: Arc<Session>,
    /// Dropping this returns the bytes. The mutex only lets it be taken through a shared reference.
    bytes: parking_lot::Mutex<Option<OwnedSemaphorePermit>>,
}

impl Reservation {
    /// Returns `None` if the session is full or has ended.
    fn new(session: Arc<Session>, bytes: u32) -> Option<Self> {
        let bytes = session
            .free_bytes
            .clone()
            .try_acquire_many_owned(bytes)
            .ok()?;
        session.is_open().then(|| Self {
            session,
            bytes: Some(bytes).into(),
        })
    }

    pub(super) fn client(&self) -> &Client {
        &self.session.client
    }

    /// Never returns the bytes. This is for a child that could not be deleted.
    pub(super) fn keep_until_session_ends(&self) {
        if let Some(bytes) = self.bytes.lock().take() {
            bytes.forget();
        }
    }
}

impl Session {
    fn is_open(&self) -> bool {
        !self.client.state().is_terminated()
    }

    /// Keeps a reference to an extra session until a check finds that it is the only one. The
    /// session therefore stays open between locks that follow each other closely.
    async fn close_when_idle(self: Arc<Self>) {
        while Arc::strong_count(&self) > 1 {
            tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
        }
    }
}

pub(super) struct Sessions {
    /// `host:port` for each server, separated by commas.
    pub(super) hosts: String,
    /// The path of the parent of all lock nodes.
    pub(super) root: String,
    /// A random id, which is part of the name of every child that this `Locker` creates.
    pub(super) locker_id: String,
    /// For ZooKeeper's `digest` authentication. It is `None` if the sessions do not log in.
    login: Option<Login>,
    /// Numbers the owner tokens. They need only be distinct, so relaxed ordering is enough.
    next_serial: AtomicU64,
    request_timeout: Duration,
    /// One group for each of [`SESSION_TIMEOUTS`]. A group's mutex is held while a session is being
    /// opened, so that concurrent callers share that session and do not each open one.
    groups: [Mutex<SessionGroup>; SESSION_TIMEOUTS.len()],
}

impl Sessions {
    pub(super) fn new(
        store_url: &mut StoreUrl,
        provider: Option<Provider>,
        request_timeout: Duration,
    ) -> Result<Self> {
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
        let root = store_url.trimmed_path()?;
        let credentials = store_url.credentials()?;
        let has_user = credentials.user.is_some();
        let password_file = store_url.take("password_file");
        let login = Login::new(credentials, password_file, provider, request_timeout)?;
        Ok(Self {
            hosts: hosts.join(","),
            root: format!("/{}", if root.is_empty() { "distlock" } else { &root }),
            locker_id: uuid::Uuid::new_v4().simple().to_string(),
            next_serial: AtomicU64::new(0),
            login: (has_user || login.can_change()).then_some(login),
            request_timeout,
            groups: Default::default(),
        })
    }

    /// Reserves room for a child whose path is `path_prefix` and a sequence number. It must be
    /// called on the background thread.
    pub(super) async fn reserve(&self, ttl: Duration, path_prefix: &str) -> Result<Reservation> {
        let too_long = || Error::config("the ZooKeeper root's path is too long");
        let bytes = u32::try_from(path_prefix.len() + PATH_OVERHEAD).ok();
        let bytes = bytes
            .filter(|&it| it <= SESSION_CAPACITY)
            .ok_or_else(too_long)?;
        let index = timeout_index(ttl);
        let mut group = self.groups[index].lock().await;
        let first = self.first_session(&mut group, index).await?;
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
            .ok_or_else(|| store_error(zookeeper_client::Error::SessionExpired))
    }

    /// The group's first session, which is opened if there is none or it has ended.
    async fn first_session(&self, group: &mut SessionGroup, index: usize) -> Result<Arc<Session>> {
        match group.first.as_ref().filter(|it| it.is_open()) {
            Some(session) => Ok(session.clone()),
            None => Ok(group.first.insert(self.open(index).await?).clone()),
        }
    }

    async fn open(&self, index: usize) -> Result<Arc<Session>> {
        let timeout = Duration::from_secs(SESSION_TIMEOUTS[index]);
        let mut connector = Client::connector()
            .with_session_timeout(timeout)
            // A host that does not reply must leave time to try the next one, within both the
            // request timeout and the session timeout.
            .with_connection_timeout((self.request_timeout / 2).min(timeout * 2 / 5))
            .with_fail_eagerly();
        if let Some(login) = &self.login {
            let Credentials { user, password } = login.credentials().await?;
            let no_user =
                || Error::config("a ZooKeeper login needs a user, as in zookeeper://user@host");
            let auth = format!(
                "{}:{}",
                user.ok_or_else(no_user)?,
                password.unwrap_or_default()
            );
            connector = connector.with_auth("digest", auth.as_bytes());
        }
        let client = connector.connect(&self.hosts).await.map_err(store_error)?;
        self.login.iter().for_each(Login::accepted);
        let free_bytes = Arc::new(Semaphore::new(SESSION_CAPACITY as usize));
        Ok(Arc::new(Session { client, free_bytes }))
    }

    /// A token that no other child has in its name, in this process or in any other.
    pub(super) fn next_owner_token(&self) -> String {
        format!(
            "{}.{}",
            self.locker_id,
            self.next_serial.fetch_add(1, Ordering::Relaxed)
        )
    }

    /// A client for requests that create no child, such as `status`. It must be called on the
    /// background thread.
    pub(super) async fn admin_client(&self) -> Result<Client> {
        let index = timeout_index(ADMIN_TIMEOUT);
        let mut group = self.groups[index].lock().await;
        Ok(self.first_session(&mut group, index).await?.client.clone())
    }

    /// The ACL for a new node. If there is a login, only that user may access the node.
    ///
    /// ZooKeeper takes a user with another password for another user. So if the password can change, the
    /// node also admits the logins that the root admits, where an operator lists the old and the new one.
    pub(super) async fn node_acl(&self, client: &Client) -> Result<Vec<Acl>> {
        let Some(login) = &self.login else {
            return Ok(Acls::anyone_all().to_vec());
        };
        let mut acl = Acls::creator_all().to_vec();
        if login.can_change() {
            let of_root = match client.get_acl(&self.root).await {
                Err(zookeeper_client::Error::NoNode) => Vec::new(),
                result => result.map_err(store_error)?.0,
            };
            acl.extend(of_root.into_iter().filter(|it| it.scheme() == "digest"));
        }
        Ok(acl)
    }

    pub(super) fn has_login(&self) -> bool {
        self.login.is_some()
    }

    pub(super) async fn create_root(&self, client: &Client) -> Result<()> {
        let acl = self.node_acl(client).await?;
        let options = CreateMode::Persistent.with_acls(Acls::new(&acl));
        client
            .mkdir(&self.root, &options)
            .await
            .map_err(store_error)
    }

    pub(super) async fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        timeout::with_timeout(self.request_timeout, STORE, request).await
    }
}

/// The index of the longest session timeout that is within `ttl`, or of the shortest if none is.
fn timeout_index(ttl: Duration) -> usize {
    let fits = |&seconds: &u64| seconds <= ttl.as_secs();
    SESSION_TIMEOUTS.iter().rposition(fits).unwrap_or(0)
}

/// Reports a client's error as `Config` if a retry cannot help, and as `Unavailable` otherwise.
pub(super) fn store_error(cause: impl Into<zookeeper_client::Error>) -> Error {
    use zookeeper_client::Error::{AuthFailed, BadArguments, InvalidAcl, NoAuth};
    let cause = cause.into();
    let kind = match cause {
        AuthFailed | BadArguments(_) | InvalidAcl | NoAuth => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, STORE).with_source(cause)
}
