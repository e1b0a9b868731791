//! Finds the writes of a Redis primary that were lost in a failover.
//!
//! Every grant and renewal sets an expiry, which the primary publishes as a keyspace notification.
//! A thread collects these in batches of 20 ms, and reads the primary's replication offset after
//! each batch. After a failover, every batch that reaches the offset at which the successor took
//! over counts as lost.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{JoinHandle, sleep};
use std::time::Duration;

use distlock_test_support::RedisServer;
use redis::{Client, Connection, InfoDict, PubSub, RedisResult};

use super::holders::key_of;
use crate::clock::{Time, now};
use crate::fault::Fault;
use crate::history::KeyLoss;

/// The arguments that make a server publish the notifications.
pub const SERVER_ARGS: [&str; 2] = ["--notify-keyspace-events", "Eg"];

const CHANNEL: &str = "__keyevent@0__:expire";
const INTERVAL: Duration = Duration::from_millis(20);

/// Keys that were written no later than the time `latest` and the replication offset `offset`.
struct Batch {
    keys: BTreeSet<String>,
    latest: Time,
    offset: u64,
}

pub struct WriteLog {
    began: Time,
    /// Tells the thread to stop. It guards no data: the batches are returned by joining the thread.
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
            // Reconnect as needed, because a fault may close connections or restart the server.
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

    /// Stops logging and returns the lost writes. `successor` is `None` if there was no failover.
    pub fn finish(self, fault: Fault, successor: Option<&RedisServer>) -> Vec<KeyLoss> {
        self.is_stopping.store(true, Relaxed);
        let batches = self.reader.join().expect("the reader of writes panicked");
        let Some(successor) = successor else {
            return Vec::new();
        };
        // If the successor does not say where it took over, no offset proves that a write was lost.
        let first_missed = successor
            .info("second_repl_offset")
            .parse()
            .unwrap_or(u64::MAX);
        let mut losses = BTreeMap::new();
        for batch in batches.iter().filter(|batch| batch.offset >= first_missed) {
            for key in &batch.keys {
                // A notification may arrive late, so the only safe lower bound is the log's start.
                let first = KeyLoss {
                    key: Some(key.clone()),
                    ..KeyLoss::between(fault, self.began, batch.latest)
                };
                losses.entry(key).or_insert(first).latest = batch.latest;
            }
        }
        losses.into_values().collect()
    }
}

/// Opens one connection for notifications and one for queries.
fn connect(client: &Client) -> RedisResult<(Connection, Connection)> {
    Ok((client.get_connection()?, client.get_connection()?))
}

/// Adds the keys of all the notifications that the server has published so far.
fn read_unread(
    events: &mut PubSub,
    queries: &mut Connection,
    keys: &mut BTreeSet<String>,
) -> RedisResult<()> {
    const END: &[u8] = b"end of the log";
    redis::cmd("PUBLISH").arg(CHANNEL).arg(END).exec(queries)?;
    loop {
        match events.get_message() {
            Ok(message) if message.get_payload_bytes() == END => return Ok(()),
            Ok(message) => keys.extend(key_of(message.get_payload_bytes())),
            Err(error) if error.is_timeout() => {}
            Err(error) => return Err(error),
        }
    }
}

struct Reader {
    is_stopping: Arc<AtomicBool>,
    batches: Vec<Batch>,
}

impl Reader {
    /// Collects batches until it is told to stop, or until the server has become a replica.
    fn follow(&mut self, mut events: Connection, mut queries: Connection) -> RedisResult<()> {
        let mut events = events.as_pubsub();
        events.subscribe(CHANNEL)?;
        events.set_read_timeout(Some(INTERVAL))?;
        while !self.is_stopping.load(Relaxed) {
            let (mut keys, end) = (BTreeSet::new(), now() + INTERVAL);
            let mut received = Ok(());
            while now() < end && received.is_ok() {
                match events.get_message() {
                    Ok(message) => keys.extend(key_of(message.get_payload_bytes())),
                    Err(error) if error.is_timeout() => {}
                    Err(error) => received = Err(error),
                }
            }
            let mut latest = now();
            let info = redis::cmd("INFO").arg("replication").query(&mut queries);
            let field = |name| info.as_ref().ok().and_then(|it: &InfoDict| it.get(name));
            let is_replica = field("role") == Some("slave".to_owned());
            let offset = field("master_repl_offset").filter(|_| !is_replica);
            if is_replica {
                // It may have accepted more writes between the end of this batch and its demotion.
                received = read_unread(&mut events, &mut queries, &mut keys);
                latest = now();
            }
            self.batches.push(Batch {
                keys,
                latest,
                // If the server has died or been demoted, it may have replicated none of the batch.
                offset: offset.and_then(|it| it.parse().ok()).unwrap_or(u64::MAX),
            });
            received?;
            if is_replica {
                break;
            }
            info?;
        }
        Ok(())
    }
}
