//! Opens a connection, and changes nothing on the server. So it is safe through any pooler.
//!
//! The driver could do this alone, but it limits the time only for the TCP handshake, and it shows
//! neither the method of the login nor the process id that the server announces.
//!
//! - `failover.rs` tries the hosts and their addresses in turn.
//! - `socket.rs` opens a socket, `tls.rs` encrypts it, and `startup.rs` logs in on it.
//! - `stream.rs` watches the server's messages during the login.

mod failover;
mod socket;
mod startup;
mod stream;
mod tls;

use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use self::failover::first_success;
use self::socket::{Address, SocketOptions};
use self::startup::{Account, Startup};
pub(super) use self::tls::Encryption;
use self::tls::Tls;
use super::client::{Client, number_at, text_at};
use super::config::{Environment, Host, Parameters, Passfile, Target};
use crate::backend::login::Login;
use crate::backend::url::StoreUrl;
use crate::types::credentials::{Credentials, Provider};
use crate::types::error::{Error, Result};

/// The settings for all connections of one `Locker`.
pub(super) struct Connector {
    target: Target,
    login: Login,
    /// The password from a service or the environment. It is used if `login` has none.
    default_password: Option<String>,
    /// The path of the file that is searched if there is no password at all.
    passfile: Option<String>,
    socket: SocketOptions,
    tls: Tls,
    startup: Startup,
    /// The limit for each address.
    connect_timeout: Option<Duration>,
    request_timeout: Duration,
    /// The deadline that [`Attempt::extend`] has set last.
    extended_deadline: Mutex<Option<Instant>>,
}

impl Connector {
    pub(super) fn new(
        store_url: &mut StoreUrl,
        provider: Option<Provider>,
        request_timeout: Duration,
    ) -> Result<Self> {
        let password = store_url.last_value("password").map(String::from);
        let from_url = Credentials {
            user: None,
            password: password.or(store_url.credentials()?.password),
        };
        let password_file = store_url.take("password_file");
        let login = Login::new(from_url, password_file, provider, request_timeout)?;
        let environment = Environment::of_process();
        let parameters = Parameters::read(store_url, &environment)?;
        let target = Target::new(&parameters)?;
        Ok(Self {
            login,
            default_password: parameters.get("password").map(String::from),
            passfile: Passfile::path(&parameters, &environment),
            socket: SocketOptions::new(&parameters, &target.hosts)?,
            tls: Tls::new(&parameters, &environment, &target.hosts)?,
            startup: Startup::new(&parameters)?,
            connect_timeout: parameters.duration("connect_timeout", Duration::from_secs(1))?,
            request_timeout,
            extended_deadline: Mutex::new(None),
            target,
        })
    }

    pub(super) fn hosts(&self) -> &[Host] {
        &self.target.hosts
    }

    pub(super) fn extended_deadline(&self) -> Option<std::time::Instant> {
        self.extended_deadline.lock().map(Instant::into_std)
    }

    /// Starts the clock, and gets the credentials. They are asked for once, however many hosts follow.
    pub(super) async fn start(&self) -> Result<Attempt<'_>> {
        let started = Instant::now();
        // This ends just before the request timeout, whose error would not name the host.
        let deadline = started + self.request_timeout * 19 / 20;
        let Credentials { user, password } = self.login.credentials().await?;
        let (user, database) = self.target.user_and_database(user)?;
        let password = password.filter(|password| !password.is_empty());
        let password = password.or_else(|| self.default_password.clone());
        let passfile = match self.passfile.clone().filter(|_| password.is_none()) {
            Some(path) => Some(read_passfile(path, started + self.request_timeout / 2).await),
            None => None,
        };
        Ok(Attempt {
            connector: self,
            user,
            database,
            password,
            passfile,
            credentials_took: started.elapsed(),
            deadline,
        })
    }
}

async fn read_passfile(path: String, deadline: Instant) -> Result<Passfile> {
    let stalled = Error::unavailable(format!("the password file {path:?} was not read in time"));
    let read = timeout_at(deadline, spawn_blocking(move || Passfile::read(&path))).await;
    read.ok().and_then(Result::ok).unwrap_or(Err(stalled))
}

/// The credentials and the deadline for opening one connection.
#[derive(Clone)]
pub(super) struct Attempt<'a> {
    connector: &'a Connector,
    user: String,
    database: String,
    password: Option<String>,
    /// An error in it matters only if the server asks for a password.
    passfile: Option<Result<Passfile>>,
    credentials_took: Duration,
    deadline: Instant,
}

/// A connection, and what opening it has shown.
pub(super) struct Opened<'a> {
    pub(super) client: Client,
    pub(super) host: &'a Host,
    pub(super) address: Address,
    pub(super) encryption: Encryption,
    /// The process id that the server or a pooler has announced at login.
    announced_pid: Option<u64>,
    /// The process id of the session that ran the first statement.
    backend_pid: u64,
    pub(super) is_writable: bool,
}

impl Opened<'_> {
    /// Whether no pooler is in between. A pooler announces a process id of its own.
    pub(super) fn is_direct(&self) -> bool {
        self.announced_pid == Some(self.backend_pid)
    }
}

impl<'a> Attempt<'a> {
    /// Connects to the first writable server. A standby grants advisory locks independently of its
    /// primary, so the URL cannot ask for one.
    pub(super) async fn open_writable(&self) -> Result<Opened<'a>> {
        let open = |host, until| self.open_any_address(host, until, true);
        first_success(Vec::from_iter(self.connector.hosts()), self.deadline, open).await
    }

    /// Connects to `host`, even if it is a standby.
    pub(super) async fn open_host(&self, host: &'a Host) -> Result<Opened<'a>> {
        self.open_any_address(host, self.deadline, false).await
    }

    /// Starts the clock again, with twice the request timeout. Checking a pooler takes more round trips
    /// than connecting did, so a distant server would otherwise never be reached through one.
    pub(super) fn extend(&self) -> Self {
        let (now, time) = (Instant::now(), self.connector.request_timeout * 2);
        *self.connector.extended_deadline.lock() = Some(now + time);
        Self {
            deadline: now + time * 19 / 20,
            credentials_took: Duration::ZERO,
            ..self.clone()
        }
    }

    /// Logs in once more at the address of `opened`. It sends no statement, so a pooler need not have a
    /// free session.
    pub(super) async fn open_beside(&self, opened: &Opened<'_>) -> Result<Client> {
        let login = self.log_in(opened.host, &opened.address);
        Ok(self.in_time(opened.host, login).await?.0)
    }

    pub(super) fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Applies the deadline and `connect_timeout` to `work`, and adds the host to its error.
    pub(super) async fn in_time<T>(
        &self,
        host: &Host,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let connector = self.connector;
        let own_limit = (connector.connect_timeout).filter(|limit| *limit < self.time_left());
        let deadline = own_limit.map_or(self.deadline, |limit| Instant::now() + limit);
        if let Ok(result) = timeout_at(deadline, work).await {
            return result.map_err(|it| Error::new(it.kind(), format!("{it} (at {host})")));
        }
        let server = format!("PostgreSQL at {host}");
        Err(match own_limit {
            Some(limit) => Error::timed_out(&server, limit).with_note("that is connect_timeout"),
            None if self.credentials_took > connector.request_timeout / 2 => {
                Error::unavailable(format!(
                    "getting the credentials took {:.1?} of the request timeout of {:?}, which left \
                     too little time to connect",
                    self.credentials_took, connector.request_timeout
                ))
            }
            None => Error::timed_out(&server, connector.request_timeout),
        })
    }

    /// `until` is the end of this host's share of the time.
    async fn open_any_address(
        &self,
        host: &'a Host,
        until: Instant,
        must_be_writable: bool,
    ) -> Result<Opened<'a>> {
        let addresses = self.in_time(host, socket::resolve(host)).await?;
        let open = |address, _| self.in_time(host, self.open(host, address, must_be_writable));
        first_success(addresses, until, open).await
    }

    async fn open(
        &self,
        host: &'a Host,
        address: Address,
        must_be_writable: bool,
    ) -> Result<Opened<'a>> {
        let (client, announced_pid, encryption) = self.log_in(host, &address).await?;
        let statement = "SELECT pg_backend_pid(), current_setting('transaction_read_only')";
        let row = client.query_one(statement).await?;
        let is_writable = text_at(&row, 1) == "off";
        if must_be_writable && !is_writable {
            return Err(Error::unavailable(
                "PostgreSQL: the database does not allow writes, as on a standby; put the primary \
                 in the URL",
            ));
        }
        Ok(Opened {
            client,
            host,
            address,
            encryption,
            announced_pid,
            backend_pid: number_at(&row, 0),
            is_writable,
        })
    }

    /// It also returns the process id that the server has announced.
    async fn log_in(
        &self,
        host: &Host,
        address: &Address,
    ) -> Result<(Client, Option<u64>, Encryption)> {
        let connector = self.connector;
        let (user, database) = (self.user.as_str(), self.database.as_str());
        let password = match &self.passfile {
            None => Ok(self.password.clone()),
            Some(Ok(file)) => Ok(file.find(host, database, user)),
            Some(Err(error)) => Err(error.clone()),
        };
        let account = Account {
            user,
            database,
            password,
        };
        let socket = connector.socket.connect(address).await?;
        let (transport, encryption) = connector.tls.negotiate(socket, host).await?;
        let login = connector
            .startup
            .log_in(transport, account, &connector.login);
        let (client, announced_pid) = login.await?;
        Ok((client, announced_pid, encryption))
    }
}
