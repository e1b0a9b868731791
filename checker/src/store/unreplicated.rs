//! Finds the writes of a primary that its successor never got.
//!
//! Every grant and renewal sets an expiry, which the primary announces. Its replication offset is
//! read after each few, and compared later with the offset at which the successor took over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{JoinHandle, sleep};
use std::time::Duration;

use distlock_test_support::RedisServer;
use redis::{Client, Connection, InfoDict, RedisResult};

use super::holders::key_of;
use crate::clock::{Time, now};
use crate::fault::Fault;
use crate::history::KeyLoss;

/// A server must be started with these.
pub const SETTINGS: [&str; 2] = ["--notify-keyspace-events", "Eg"];
const CHANNEL: &str = "__keyevent@0__:expire";
const INTERVAL: Duration = Duration::from_millis(20);

/// Locks that were written by this time, and at no later offset than this.
struct Batch {
    keys: BTreeSet<String>,
    by: Time,
    offset: u64,
}

pub struct WriteLog {
    began: Time,
    is_stopping: Arc<AtomicBool>,
    reader: JoinHandle<Vec<Batch>>,
}

impl WriteLog {
    pub fn start(primary: &RedisServer) -> Self {
        let client = Client::open(primary.url()).expect("the server's URL");
        let is_stopping = Arc::<AtomicBool>::default();
        let mut reader = Reader {
            is_stopping: is_stopping.clone(),
            batches: Vec::new(),
        };
        let mut first = Some(connect(&client));
        let reader = std::thread::spawn(move || {
            // A fault may close the connections, or restart the server.
            while !reader.is_stopping.load(Relaxed) {
                let connections = first.take().unwrap_or_else(|| connect(&client));
                match connections.and_then(|(events, queries)| reader.follow(events, queries)) {
                    Ok(()) => break,
                    Err(_) => sleep(INTERVAL),
                }
            }
            reader.batches
        });
        Self {
            began: now(),
            is_stopping,
            reader,
        }
    }

    /// What was lost, if `successor` has taken the primary's place.
    pub fn finish(self, fault: Fault, successor: Option<&RedisServer>) -> Vec<KeyLoss> {
        self.is_stopping.store(true, Relaxed);
        let batches = self.reader.join().expect("the reader of writes panicked");
        let Some(successor) = successor else {
            return Vec::new();
        };
        let first_missed = successor.info("second_repl_offset").parse().unwrap_or(0);
        let mut losses = BTreeMap::new();
        for batch in batches.iter().filter(|batch| batch.offset >= first_missed) {
            for key in &batch.keys {
                let first = KeyLoss {
                    fault,
                    key: Some(key.clone()),
                    holder: None,
                    // The reader may be late in hearing of a write, so only its start is certain.
                    after: self.began,
                    by: batch.by,
                };
                losses.entry(key).or_insert(first).by = batch.by;
            }
        }
        losses.into_values().collect()
    }
}

fn connect(client: &Client) -> RedisResult<(Connection, Connection)> {
    Ok((client.get_connection()?, client.get_connection()?))
}

struct Reader {
    is_stopping: Arc<AtomicBool>,
    batches: Vec<Batch>,
}

impl Reader {
    /// Until it is told to stop, or the server has become a replica.
    fn follow(&mut self, mut events: Connection, mut queries: Connection) -> RedisResult<()> {
        let mut events = events.as_pubsub();
        events.subscribe(CHANNEL)?;
        events.set_read_timeout(Some(INTERVAL))?;
        while !self.is_stopping.load(Relaxed) {
            let (mut keys, end) = (BTreeSet::new(), now() + INTERVAL);
            let mut heard = Ok(());
            while now() < end && heard.is_ok() {
                match events.get_message() {
                    Ok(message) => keys.extend(key_of(message.get_payload_bytes())),
                    Err(error) if error.is_timeout() => {}
                    Err(error) => heard = Err(error),
                }
            }
            let by = now();
            let info = redis::cmd("INFO").arg("replication").query(&mut queries);
            let field = |name| info.as_ref().ok().and_then(|it: &InfoDict| it.get(name));
            let is_replica = field("role") == Some("slave".to_owned());
            let offset = field("master_repl_offset").filter(|_| !is_replica);
            self.batches.push(Batch {
                keys,
                by,
                // A server that has died or stepped down may have passed on none of them.
                offset: offset.and_then(|it| it.parse().ok()).unwrap_or(u64::MAX),
            });
            heard?;
            if is_replica {
                break;
            }
            info?;
        }
        Ok(())
    }
}
