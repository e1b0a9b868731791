//! A `SET NX PX` lock on one Redis server that is correct apart from one classic mistake. The tests
//! use it to show that the checker catches a broken lock.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, cmd};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::workload::TTL;

const RETRY_DELAY: Duration = Duration::from_millis(10);

/// Runs the command `ARGV[2]` on the key if its value is the owner token `ARGV[1]`.
const IF_OWNER: &str = "return redis.call('GET', KEYS[1]) == ARGV[1] \
                       and redis.call(ARGV[2], KEYS[1], unpack(ARGV, 3)) or 0";

/// The mistake that the broken lock makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Flaw {
    /// It releases the key without checking who owns it.
    BareDel,
    /// It never renews the lease, and assumes that it still holds the lock.
    NeverRenews,
}

#[derive(Clone)]
pub struct BrokenLock {
    connection: MultiplexedConnection,
    flaw: Flaw,
}

pub struct BrokenGuard {
    state: Arc<LockState>,
    /// Dropping this cancels the renewal task.
    _renewal: JoinSet<Result<()>>,
}

/// What a guard shares with its renewal task.
struct LockState {
    lock: BrokenLock,
    key: String,
    token: u128,
    /// When the last successful `SET` or renewal was sent, or `None` once a renewal has failed.
    confirmed: Mutex<Option<Instant>>,
}

impl BrokenLock {
    pub async fn connect(url: &str, flaw: Flaw) -> Result<Self> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let client = redis::Client::open(url)?;
        let connection = client
            .get_multiplexed_async_connection_with_config(&config)
            .await?;
        Ok(Self { connection, flaw })
    }

    pub async fn acquire(&self, key: &str, wait: Duration) -> Result<Option<BrokenGuard>> {
        let (token, start) = (fastrand::u128(..), Instant::now());
        let mut set = cmd("SET");
        set.arg(key)
            .arg(token)
            .arg("NX")
            .arg("PX")
            .arg(TTL.as_millis());
        while start.elapsed() <= wait {
            let sent = Instant::now();
            if self.query(&set).await? {
                let (lock, key, confirmed) = (self.clone(), key.to_owned(), Mutex::new(Some(sent)));
                let state = Arc::new(LockState {
                    lock,
                    key,
                    token,
                    confirmed,
                });
                let mut renewal = JoinSet::new();
                if self.flaw != Flaw::NeverRenews {
                    renewal.spawn(state.clone().renew());
                }
                return Ok(Some(BrokenGuard {
                    state,
                    _renewal: renewal,
                }));
            }
            sleep(RETRY_DELAY).await;
        }
        Ok(None)
    }

    async fn query<T: redis::FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        Ok(command.query_async(&mut self.connection.clone()).await?)
    }
}

impl LockState {
    fn if_owner(&self, command: &str) -> Cmd {
        cmd("EVAL")
            .arg(IF_OWNER)
            .arg(1)
            .arg(&self.key)
            .arg(self.token)
            .arg(command)
            .clone()
    }

    fn is_current(&self) -> bool {
        let confirmed = self.confirmed.lock().unwrap();
        confirmed.is_some_and(|sent| sent.elapsed() < TTL.mul_f64(0.95))
    }

    async fn renew(self: Arc<Self>) -> Result<()> {
        while self.is_current() {
            sleep(TTL / 3).await;
            let sent = Instant::now();
            let is_owner: bool = self
                .lock
                .query(self.if_owner("PEXPIRE").arg(TTL.as_millis()))
                .await?;
            *self.confirmed.lock().unwrap() = is_owner.then_some(sent);
        }
        Ok(())
    }
}

impl BrokenGuard {
    pub fn is_held(&self) -> bool {
        self.state.lock.flaw == Flaw::NeverRenews || self.state.is_current()
    }

    /// Uses the server's time in microseconds as the fencing number.
    pub async fn fence(&self) -> Result<u64> {
        let (seconds, micros): (u64, u64) = self.state.lock.query(&cmd("TIME")).await?;
        Ok(seconds * 1_000_000 + micros)
    }

    pub async fn release(self) -> Result<()> {
        let state = &self.state;
        match state.lock.flaw {
            Flaw::BareDel => state.lock.query(cmd("DEL").arg(&state.key)).await,
            Flaw::NeverRenews => state.lock.query(&state.if_owner("DEL")).await,
        }
    }
}
