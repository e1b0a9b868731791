//! A `Locker`'s sessions. A crashed holder's node lasts as long as its session does, so a lock goes
//! to the session with the longest timeout within its `ttl`.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;
use zookeeper_client::{Acls, Client, CreateMode, CreateOptions};

use crate::address::{Address, decode};
use crate::background;
use crate::error::{Error, ErrorKind, Result};

pub(super) const STORE: &str = "ZooKeeper";

/// The timeouts that are asked for, in seconds. The server may grant others.
const TIMEOUTS: [u64; 7] = [1, 2, 5, 10, 20, 30, 60];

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
    clients: [Mutex<Option<Client>>; TIMEOUTS.len()],
}

impl Sessions {
    pub(super) fn new(address: &Address, patience: Duration) -> Result<Self> {
        let host = |url: &url::Url| {
            let name = url
                .host_str()
                .ok_or_else(|| Error::config("the URL names no host"))?;
            Ok(format!("{name}:{}", url.port().unwrap_or(2181)))
        };
        let hosts = address.hosts.iter().map(host).collect::<Result<Vec<_>>>()?;
        let root = decode(address.url.path().trim_matches('/'))?;
        let (user, password) = address.login()?;
        Ok(Self {
            hosts: hosts.join(","),
            root: format!("/{}", if root.is_empty() { "distlock" } else { &root }),
            id: uuid::Uuid::new_v4().simple().to_string(),
            serial: AtomicU64::new(0),
            login: user.map(|user| format!("{user}:{}", password.unwrap_or_default())),
            patience,
            clients: Default::default(),
        })
    }

    /// Must run on the library's thread, which then drives the session.
    pub(super) async fn client(&self, ttl: Duration) -> Result<Client> {
        let fitting = TIMEOUTS
            .iter()
            .rposition(|&seconds| seconds <= ttl.as_secs());
        let index = fitting.unwrap_or(0);
        let mut slot = self.clients[index].lock().await;
        if let Some(client) = slot.as_ref().filter(|it| !it.state().is_terminated()) {
            return Ok(client.clone());
        }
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
        Ok(slot.insert(client).clone())
    }

    /// A name that no other child has.
    pub(super) fn next_ticket(&self) -> String {
        format!(
            "{}.{}",
            self.id,
            self.serial.fetch_add(1, Ordering::Relaxed)
        )
    }

    /// A session for what takes no lock.
    pub(super) async fn any(&self) -> Result<Client> {
        self.client(Duration::from_secs(30)).await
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
        background::within(self.patience, STORE, request).await
    }
}

pub(super) fn failed(cause: impl Into<zookeeper_client::Error>) -> Error {
    use zookeeper_client::Error::{AuthFailed, BadArguments, InvalidAcl, NoAuth};
    let cause = cause.into();
    let kind = match cause {
        AuthFailed | BadArguments(_) | InvalidAcl | NoAuth => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, STORE).because(cause)
}
