//! Keeps the map from a cluster's slots to its primaries.
//!
//! One background task requests `CLUSTER SLOTS` at intervals, and replaces the whole map with the
//! reply. Between two refreshes, a `MOVED` reply corrects a single slot. An outdated map normally
//! costs only a redirection, because a node rejects keys of a slot that it does not serve.
//!
//! The task holds a weak reference, and ends once the [`Cluster`] has been dropped.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::RwLock;
use redis::{Value, cmd, from_redis_value_ref};

use super::Topology;
use super::refresh::{Refresh, RefreshTimer};
use crate::backend::BackendFuture;
use crate::backend::redis::config::Endpoint;
use crate::backend::redis::deployment::node::{Node, NodeFactory};
use crate::runtime::thread;
use crate::types::error::{Error, Result};

/// The time between refreshes. A frozen primary sends no redirection, so only polling finds the
/// replica that has replaced it.
const INTERVAL: Duration = Duration::from_millis(500);

/// How long one node has to reply before the next one is asked as well.
const STAGGER: Duration = Duration::from_millis(100);

pub(crate) struct Cluster {
    factory: NodeFactory,
    /// The hosts in the URL. They are never forgotten.
    seeds: Vec<Endpoint>,
    /// Requests read it, and a refresh or a redirection writes it. It is never held across an
    /// await.
    map: RwLock<SlotMap>,
    refresh: Refresh,
}

#[derive(Default)]
struct SlotMap {
    /// The primary of each range of slots, sorted by slot.
    ranges: Vec<(RangeInclusive<u16>, Arc<Node>)>,
    /// The slots that `MOVED` replies have corrected since the last refresh.
    moved: HashMap<u16, Arc<Node>>,
    /// The seeds, primaries and replicas. A node connects only when it is used.
    known: HashMap<Endpoint, Arc<Node>>,
}

/// A range of slots, and its primary followed by its replicas.
type Shard = (RangeInclusive<u16>, Vec<Endpoint>);

impl Cluster {
    /// Starts the task that refreshes the map. No slot has a node until its first refresh ends.
    pub(crate) fn start(seeds: Vec<Endpoint>, factory: NodeFactory) -> Result<Arc<Self>> {
        let this = Arc::new(Self {
            factory,
            seeds,
            map: RwLock::default(),
            refresh: Refresh::new(),
        });
        this.apply(&[]);
        thread::runtime()?.spawn(refresh_loop(Arc::downgrade(&this), this.refresh.timer()));
        Ok(this)
    }

    /// Replaces the map. A node that is still in the cluster keeps its connections.
    fn apply(&self, shards: &[Shard]) {
        let mut map = self.map.write();
        let members = shards
            .iter()
            .flat_map(|(_, members)| members)
            .chain(&self.seeds);
        let known: HashMap<_, _> = members
            .map(|at| (at.clone(), self.node_at(&map, at)))
            .collect();
        let owner =
            |(slots, members): &Shard| Some((slots.clone(), known.get(members.first()?)?.clone()));
        let mut ranges: Vec<_> = shards.iter().filter_map(owner).collect();
        ranges.sort_by_key(|(slots, _)| *slots.start());

        let same =
            |(a, b): (&(_, Arc<Node>), &(_, Arc<Node>))| a.0 == b.0 && Arc::ptr_eq(&a.1, &b.1);
        let changed = ranges.len() != map.ranges.len() || !ranges.iter().zip(&map.ranges).all(same);
        *map = SlotMap {
            ranges,
            moved: HashMap::new(),
            known,
        };
        drop(map);
        // A waiter's lock may be on another node now, where the waiter is not subscribed.
        if changed {
            self.factory.notifications.notify_all();
        }
    }

    fn node_at(&self, map: &SlotMap, endpoint: &Endpoint) -> Arc<Node> {
        let known = map.known.get(endpoint).cloned();
        known.unwrap_or_else(|| self.factory.node(endpoint.clone()))
    }
}

async fn refresh_loop(cluster: Weak<Cluster>, mut timer: RefreshTimer) {
    // The same node is asked each time, so that the map does not alternate between two nodes'
    // views. After a request has asked for a refresh, the other nodes are asked first.
    let mut last_source: Option<Endpoint> = None;
    let mut was_requested = timer.wait_for_first_request().await;
    loop {
        let Some(cluster) = cluster.upgrade() else {
            return;
        };
        let mut nodes: Vec<_> = cluster.map.read().known.values().cloned().collect();
        nodes.sort_by_cached_key(|node| {
            let is_last_source = last_source.as_ref() == Some(&node.target.endpoint);
            (node.target.is_failing(), is_last_source == was_requested)
        });
        let result = fetch_from_any(&nodes).await.map(|(endpoint, shards)| {
            last_source = Some(endpoint);
            cluster.apply(&shards);
        });
        cluster.refresh.report(result);
        drop(cluster);
        was_requested = timer.wait(INTERVAL).await;
    }
}

/// Asks `nodes` in order, `STAGGER` apart, and returns the first map that arrives. If all of them
/// fail, it prefers an error that is not transient, since that tells the user what to fix.
async fn fetch_from_any(nodes: &[Arc<Node>]) -> Result<(Endpoint, Vec<Shard>)> {
    let mut requests = FuturesUnordered::new();
    for (position, node) in (0..).zip(nodes) {
        requests.push(async move {
            tokio::time::sleep(STAGGER * position).await;
            Ok((node.target.endpoint.clone(), fetch_shards(node).await?))
        });
    }
    let mut best_error = Error::unavailable("no node of the cluster is known");
    while let Some(reply) = requests.next().await {
        match reply {
            Ok(description) => return Ok(description),
            Err(error) if best_error.is_transient() => best_error = error,
            Err(_) => {}
        }
    }
    Err(best_error)
}

async fn fetch_shards(node: &Node) -> Result<Vec<Shard>> {
    let source = &node.target.endpoint;
    let replies = node
        .query(vec![cmd("CLUSTER").arg("SLOTS").clone()])
        .await?;
    let shards = replies
        .first()
        .and_then(Value::as_sequence)
        .unwrap_or_default();
    let shards: Vec<_> = shards
        .iter()
        .filter_map(|shard| parse_shard(shard, source))
        .collect();
    match shards.is_empty() {
        true => Err(Error::unavailable(format!(
            "Redis at {source} knows no cluster slots"
        ))),
        false => Ok(shards),
    }
}

/// Reads one element of the reply to `CLUSTER SLOTS` that `source` sent.
fn parse_shard(shard: &Value, source: &Endpoint) -> Option<Shard> {
    let [first, last, members @ ..] = shard.as_sequence()? else {
        return None;
    };
    let member = |member: &Value| {
        let [host, port, ..] = member.as_sequence()? else {
            return None;
        };
        let host: Option<String> = from_redis_value_ref(host).ok()?;
        source.resolve(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?)
    };
    let slots = from_redis_value_ref(first).ok()?..=from_redis_value_ref(last).ok()?;
    Some((slots, members.iter().map_while(member).collect()))
}

impl Topology for Cluster {
    fn node(&self, slot: u16) -> Option<Arc<Node>> {
        let map = self.map.read();
        let index = map.ranges.partition_point(|(slots, _)| *slots.end() < slot);
        let range = map
            .ranges
            .get(index)
            .filter(|(slots, _)| slots.contains(&slot));
        map.moved
            .get(&slot)
            .or(range.map(|(_, node)| node))
            .cloned()
    }

    fn nodes(&self) -> Vec<Arc<Node>> {
        let map = self.map.read();
        let owns = |node: &&Arc<Node>| map.ranges.iter().any(|(_, owner)| Arc::ptr_eq(owner, node));
        map.known.values().filter(owns).cloned().collect()
    }

    fn next_refresh(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.refresh.next())
    }

    fn request_refresh(&self) {
        self.refresh.request_refresh();
    }

    fn is_cluster(&self) -> bool {
        true
    }

    fn redirect(&self, slot: u16, endpoint: Endpoint, is_permanent: bool) -> Option<Arc<Node>> {
        let mut map = self.map.write();
        let node = self.node_at(&map, &endpoint);
        map.known.insert(endpoint, node.clone());
        if is_permanent {
            map.moved.insert(slot, node.clone());
            self.request_refresh();
        }
        Some(node)
    }
}
