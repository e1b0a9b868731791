//! Keeps the map of a cluster's slots.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::RwLock;
use redis::{Value, cmd, from_redis_value_ref};

use super::Topology;
use super::refresh::{Pace, Survey};
use crate::backend::BackendFuture;
use crate::backend::redis::config::Endpoint;
use crate::backend::redis::deployment::node::{Dialer, Node};
use crate::runtime::thread;
use crate::types::error::{Error, Result};

/// A primary that is frozen redirects nobody, so its successor has to be looked for.
const INTERVAL: Duration = Duration::from_millis(500);
/// How long a node has to describe the cluster before the next is asked as well.
const STAGGER: Duration = Duration::from_millis(100);

pub(crate) struct Cluster {
    dialer: Dialer,
    seeds: Vec<Endpoint>,
    map: RwLock<Map>,
    survey: Survey,
}

#[derive(Default)]
struct Map {
    /// In order of slot.
    ranges: Vec<(RangeInclusive<u16>, Arc<Node>)>,
    /// What redirections have told since.
    moved: HashMap<u16, Arc<Node>>,
    /// Seeds, primaries and replicas. A node connects only when it is used.
    known: HashMap<Endpoint, Arc<Node>>,
}

/// Slots, and their primary followed by its replicas.
type Shard = (RangeInclusive<u16>, Vec<Endpoint>);

impl Cluster {
    pub(crate) fn watch(seeds: Vec<Endpoint>, dialer: Dialer) -> Result<Arc<Self>> {
        let this = Arc::new(Self {
            dialer,
            seeds,
            map: RwLock::default(),
            survey: Survey::new(),
        });
        this.adopt(&[]);
        thread::runtime()?.spawn(poll(Arc::downgrade(&this), this.survey.pace()));
        Ok(this)
    }

    fn adopt(&self, shards: &[Shard]) {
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
        *map = Map {
            ranges,
            moved: HashMap::new(),
            known,
        };
        drop(map);
        if changed {
            self.dialer.mailboxes.stir_all();
        }
    }

    fn node_at(&self, map: &Map, endpoint: &Endpoint) -> Arc<Node> {
        let known = map.known.get(endpoint).cloned();
        known.unwrap_or_else(|| self.dialer.node(endpoint.clone()))
    }
}

async fn poll(owner: Weak<Cluster>, mut pace: Pace) {
    // The same node is asked for as long as all is well, so that two views do not alternate.
    let mut informant: Option<Endpoint> = None;
    let mut suspicious = false;
    loop {
        let Some(cluster) = owner.upgrade() else {
            return;
        };
        let mut nodes: Vec<_> = cluster.map.read().known.values().cloned().collect();
        nodes.sort_by_cached_key(|node| {
            let is_informant = informant.as_ref() == Some(&node.target.endpoint);
            (node.target.is_failing(), is_informant == suspicious)
        });
        let outcome = first_description(&nodes).await.map(|(endpoint, shards)| {
            informant = Some(endpoint);
            cluster.adopt(&shards);
        });
        cluster.survey.report(outcome);
        drop(cluster);
        suspicious = pace.rest(INTERVAL).await;
    }
}

/// If no node gives one, the error is one that waiting would not cure, where there is such.
async fn first_description(nodes: &[Arc<Node>]) -> Result<(Endpoint, Vec<Shard>)> {
    let mut asks = FuturesUnordered::new();
    for (turn, node) in (0..).zip(nodes) {
        asks.push(async move {
            tokio::time::sleep(STAGGER * turn).await;
            Ok((node.target.endpoint.clone(), describe(node).await?))
        });
    }
    let mut telling = Error::unavailable("no node of the cluster is known");
    while let Some(answer) = asks.next().await {
        match answer {
            Ok(description) => return Ok(description),
            Err(error) if telling.is_transient() => telling = error,
            Err(_) => {}
        }
    }
    Err(telling)
}

async fn describe(node: &Node) -> Result<Vec<Shard>> {
    let asked = &node.target.endpoint;
    let replies = node
        .query(vec![cmd("CLUSTER").arg("SLOTS").clone()])
        .await?;
    let shards = replies
        .first()
        .and_then(Value::as_sequence)
        .unwrap_or_default();
    let shards: Vec<_> = shards
        .iter()
        .filter_map(|shard| parse_shard(shard, asked))
        .collect();
    match shards.is_empty() {
        true => Err(Error::unavailable(format!(
            "Redis at {asked} knows no cluster slots"
        ))),
        false => Ok(shards),
    }
}

fn parse_shard(shard: &Value, asked: &Endpoint) -> Option<Shard> {
    let [first, last, members @ ..] = shard.as_sequence()? else {
        return None;
    };
    let member = |member: &Value| {
        let [host, port, ..] = member.as_sequence()? else {
            return None;
        };
        let host: Option<String> = from_redis_value_ref(host).ok()?;
        asked.beside(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?)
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

    fn next_survey(&self) -> BackendFuture<'_, ()> {
        Box::pin(self.survey.next())
    }

    fn suspect(&self) {
        self.survey.suspect();
    }

    fn is_cluster(&self) -> bool {
        true
    }

    fn redirect(&self, slot: u16, endpoint: Endpoint, for_good: bool) -> Option<Arc<Node>> {
        let mut map = self.map.write();
        let node = self.node_at(&map, &endpoint);
        map.known.insert(endpoint, node.clone());
        if for_good {
            map.moved.insert(slot, node.clone());
            self.suspect();
        }
        Some(node)
    }
}
