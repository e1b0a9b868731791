//! A program that acquires locks on request. Each request and each reply is one line.
//!
//! This file is compiled against every release, so it uses only what the first one has.

use std::collections::HashMap;
use std::time::Duration;

use distlock::{Error, Guard, LockRequest, Locker};
use tokio::task::JoinHandle;

/// The variable that holds the store's URL.
pub const URL_VARIABLE: &str = "DISTLOCK_TEST_UPGRADE_URL";
/// What each reply starts with, since a test harness writes to the same output.
pub const REPLY_PREFIX: &str = "reply: ";

/// Far longer than a test waits, so that expiry cannot be why one passes.
const LONG: Duration = Duration::from_secs(120);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

pub fn main() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let builder = Locker::builder(std::env::var(URL_VARIABLE).unwrap());
    let builder = builder.ttl(LONG).request_timeout(REQUEST_TIMEOUT);
    let mut worker = Worker {
        locker: runtime.block_on(builder.connect()).unwrap(),
        held: HashMap::new(),
        waiting: HashMap::new(),
    };
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        let words: Vec<&str> = line.split('\t').collect();
        match runtime.block_on(worker.handle(&words)) {
            Ok(reply) => println!("{REPLY_PREFIX}{reply}"),
            Err(error) => println!("{REPLY_PREFIX}{:?}: {error}", error.kind()),
        }
    }
}

struct Worker {
    locker: Locker,
    held: HashMap<String, Guard>,
    waiting: HashMap<String, JoinHandle<Result<Guard, Error>>>,
}

impl Worker {
    async fn handle(&mut self, words: &[&str]) -> Result<String, Error> {
        match *words {
            ["try", key, kind] => {
                let guard = self.request(key, kind).wait(Duration::ZERO).await?;
                self.held.insert(key.to_owned(), guard);
            }
            ["wait", key, kind] => {
                let request = self.request(key, kind).wait_forever();
                let task = tokio::spawn(async move { request.await });
                self.waiting.insert(key.to_owned(), task);
            }
            ["poll", key] if !self.waiting[key].is_finished() => return Ok("waiting".to_owned()),
            ["poll", key] => {
                let guard = self.waiting.remove(key).unwrap().await.unwrap()?;
                self.held.insert(key.to_owned(), guard);
            }
            ["release", key] => self.held.remove(key).unwrap().release().await?,
            ["fence", key] => return Ok(self.held[key].fence().await?.to_string()),
            ["status", key] => {
                let Some(status) = self.locker.status(key).await? else {
                    return Ok("free".to_owned());
                };
                let pid = status.holder.map(|holder| holder.pid);
                return Ok(format!("holder {pid:?}, waiters {}", status.waiters));
            }
            ["list", start] => {
                let held = self.locker.list(start).await?;
                let keys: Vec<String> = held.into_iter().map(|status| status.key).collect();
                return Ok(keys.join("\t"));
            }
            ["force-release", key] => drop(self.locker.force_release(key).await?),
            _ => panic!("unknown request {words:?}"),
        }
        Ok("ok".to_owned())
    }

    fn request(&self, key: &str, kind: &str) -> LockRequest {
        let request = self.locker.lock(key);
        match kind {
            "exclusive" => request,
            "shared" => request.shared(),
            "two permits" => request.permits(2),
            "min_hold" => request.min_hold(LONG),
            _ => panic!("unknown kind {kind:?}"),
        }
    }
}
