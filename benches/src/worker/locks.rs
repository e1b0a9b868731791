//! The locks that are implemented in Rust, and the body that runs under them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use distlock::{ErrorKind, Locker, distributed_lock};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncCommands, AsyncConnectionConfig, Client, IntoConnectionInfo, Script};
use rslock::{LockError, LockManager};

use crate::protocol::{DEFAULT, Job};

const TTL: Duration = Duration::from_secs(30);

pub enum Body {
    Empty,
    Increment(MultiplexedConnection, String),
}

impl Body {
    /// Runs the body, and returns the time at which it began. That is when the wait for the lock
    /// ended.
    async fn run(&mut self) -> Result<Instant> {
        let began = Instant::now();
        if let Self::Increment(store, counter) = self {
            let count: u64 = store.get(&*counter).await?;
            let () = store.set(&*counter, count + 1).await?;
        }
        Ok(began)
    }
}

pub enum Lock {
    Distlock(Locker),
    Rslock(LockManager),
    /// A hand-written lock that polls with `SET NX PX` and releases with a script.
    Loop {
        store: MultiplexedConnection,
        release: Script,
        pause: Duration,
    },
    /// A mutex for each key within one process, as the limit of what a distributed lock could reach.
    LocalMutex(Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>),
    /// No lock at all.
    Broken,
}

impl Lock {
    pub async fn connect(job: &Job) -> Result<Self> {
        let pause = match job.setting.as_str() {
            DEFAULT => None,
            millis => Some(Duration::from_millis(millis.parse()?)),
        };
        let distlock = || match job.address.contains("://") {
            true => Locker::builder(job.address.clone()),
            false => Locker::builder(format!("redis://{}", job.address)),
        };
        Ok(match job.lock.as_str() {
            "distlock" => Self::Distlock(distlock().connect().await?),
            "distlock-no-await" => Self::Distlock(distlock().await_release(false).connect().await?),
            "distlock-no-handoff" => {
                Self::Distlock(distlock().local_handoff(Duration::ZERO).connect().await?)
            }
            "rslock" => {
                let mut manager = LockManager::from_clients(vec![client(&job.address)?]);
                if let Some(pause) = pause {
                    manager.set_retry(u32::MAX, pause);
                }
                Self::Rslock(manager)
            }
            "loop" => Self::Loop {
                store: connect(&job.address).await?,
                release: Script::new(include_str!("release.lua")),
                pause: pause.unwrap_or(Duration::from_millis(100)),
            },
            "limit" => Self::LocalMutex(Mutex::default()),
            "broken" => Self::Broken,
            other => bail!("no Rust lock is named {other}"),
        })
    }

    /// Runs `body` under the lock, and returns the time at which it began. Returns `None` if an
    /// attempt fails after `close`.
    pub async fn run(&self, key: &str, body: &mut Body, close: Instant) -> Result<Option<Instant>> {
        loop {
            let began = self.attempt(key, body).await?;
            if began.is_some() || Instant::now() >= close {
                return Ok(began);
            }
        }
    }

    /// Makes one call to the lock, and returns `None` if that call gave up.
    async fn attempt(&self, key: &str, body: &mut Body) -> Result<Option<Instant>> {
        let began = match self {
            Self::Distlock(locker) => match guarded(locker, key, body).await {
                Err(error) if error.kind() == ErrorKind::Busy => return Ok(None),
                outcome => outcome?,
            },
            Self::Rslock(manager) => {
                let lock = match manager.lock(key, TTL).await {
                    Err(LockError::Unavailable) => return Ok(None),
                    outcome => outcome?,
                };
                let began = body.run().await;
                manager.unlock(&lock).await;
                began
            }
            Self::Loop {
                store,
                release,
                pause,
            } => {
                let (mut store, token) = (store.clone(), fastrand::u64(..));
                let mut set = redis::cmd("SET");
                set.arg(key)
                    .arg(token)
                    .arg("NX")
                    .arg("PX")
                    .arg(TTL.as_millis() as u64);
                if !set.query_async::<bool>(&mut store).await? {
                    // Even a sleep of zero would last until the timer's next tick.
                    if !pause.is_zero() {
                        tokio::time::sleep(*pause).await;
                    }
                    return Ok(None);
                }
                let began = body.run().await;
                let () = release.key(key).arg(token).invoke_async(&mut store).await?;
                began
            }
            Self::LocalMutex(mutexes) => {
                let mutex = {
                    let mut mutexes = mutexes.lock().expect("nothing panics under this mutex");
                    mutexes.entry(key.to_owned()).or_default().clone()
                };
                let _guard = mutex.lock().await;
                body.run().await
            }
            Self::Broken => body.run().await,
        };
        began.map(Some)
    }
}

/// The outer `Result` is the lock's, and the inner one is the body's.
#[distributed_lock(key = "<key>", locker = locker)]
async fn guarded(
    locker: &Locker,
    key: &str,
    body: &mut Body,
) -> Result<Result<Instant>, distlock::Error> {
    Ok(body.run().await)
}

fn client(address: &str) -> Result<Client> {
    let info = format!("redis://{address}").into_connection_info()?;
    let no_delay = TcpSettings::default().set_nodelay(true);
    Ok(Client::open(info.set_tcp_settings(no_delay))?)
}

pub async fn connect(address: &str) -> Result<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    Ok(client(address)?
        .get_multiplexed_async_connection_with_config(&config)
        .await?)
}
