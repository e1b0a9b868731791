//! A `SET NX PX` lock on one Redis server, correct but for one classic mistake.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, cmd};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::workload::TTL;

const RETRY: Duration = Duration::from_millis(10);
const IF_OURS: &str = "return redis.call('GET', KEYS[1]) == ARGV[1] \
                       and redis.call(ARGV[2], KEYS[1], unpack(ARGV, 3)) or 0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Flaw {
    /// Releases without looking at whose key it is.
    BareDel,
    /// Takes the key once, and trusts it from then on.
    NeverRenews,
}

#[derive(Clone)]
pub struct BrokenLock {
    connection: MultiplexedConnection,
    flaw: Flaw,
}

pub struct BrokenGuard {
    claim: Arc<Claim>,
    _renewal: JoinSet<Result<()>>,
}

struct Claim {
    lock: BrokenLock,
    key: String,
    token: u128,
    /// When the last request that set the key's expiry was sent; `None` once the key is not ours.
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

    pub async fn take(&self, key: &str, wait: Duration) -> Result<Option<BrokenGuard>> {
        let (token, start) = (fastrand::u128(..), Instant::now());
        let mut set = cmd("SET");
        set.arg(key)
            .arg(token)
            .arg("NX")
            .arg("PX")
            .arg(TTL.as_millis());
        while start.elapsed() <= wait {
            let sent = Instant::now();
            if self.ask(&set).await? {
                let (lock, key, confirmed) = (self.clone(), key.to_owned(), Mutex::new(Some(sent)));
                let claim = Arc::new(Claim {
                    lock,
                    key,
                    token,
                    confirmed,
                });
                let mut renewal = JoinSet::new();
                if self.flaw != Flaw::NeverRenews {
                    renewal.spawn(claim.clone().renew());
                }
                return Ok(Some(BrokenGuard {
                    claim,
                    _renewal: renewal,
                }));
            }
            sleep(RETRY).await;
        }
        Ok(None)
    }

    async fn ask<T: redis::FromRedisValue>(&self, command: &Cmd) -> Result<T> {
        Ok(command.query_async(&mut self.connection.clone()).await?)
    }
}

impl Claim {
    fn if_ours(&self, verb: &str) -> Cmd {
        cmd("EVAL")
            .arg(IF_OURS)
            .arg(1)
            .arg(&self.key)
            .arg(self.token)
            .arg(verb)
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
            let ours: bool = self
                .lock
                .ask(self.if_ours("PEXPIRE").arg(TTL.as_millis()))
                .await?;
            *self.confirmed.lock().unwrap() = ours.then_some(sent);
        }
        Ok(())
    }
}

impl BrokenGuard {
    pub fn is_held(&self) -> bool {
        self.claim.lock.flaw == Flaw::NeverRenews || self.claim.is_current()
    }

    pub async fn fence(&self) -> Result<u64> {
        let (seconds, micros): (u64, u64) = self.claim.lock.ask(&cmd("TIME")).await?;
        Ok(seconds * 1_000_000 + micros)
    }

    pub async fn release(self) -> Result<()> {
        let claim = &self.claim;
        match claim.lock.flaw {
            Flaw::BareDel => claim.lock.ask(cmd("DEL").arg(&claim.key)).await,
            Flaw::NeverRenews => claim.lock.ask(&claim.if_ours("DEL")).await,
        }
    }
}
