//! A Redis Cluster of three shards.

use std::collections::BTreeMap;

use super::{GroupOptions, addresses, catch_up, host_and_port, up};
use crate::launch::Role;
use crate::redis_server::RedisServer;
use crate::wait::until_agreed;

const SHARDS: usize = 3;
const SLOTS: usize = 16384;

pub struct Cluster {
    /// The first three start as the primaries, and server `i` belongs to shard `i % 3`.
    pub servers: Vec<RedisServer>,
    ids: Vec<String>,
}

/// What one node says of another.
#[derive(Debug, PartialEq)]
struct Member {
    /// Whose replica it is.
    primary: Option<usize>,
    slots: Vec<(u16, u16)>,
}

impl Cluster {
    /// With no replicas.
    pub fn start() -> Self {
        Self::start_with(&GroupOptions::steady())
    }

    /// Takes two seconds, for which a new primary refuses writes.
    pub fn start_with(options: &GroupOptions) -> Self {
        let timeout = options.failure_timeout.as_millis().to_string();
        let mut builder = (options.server.clone())
            .args(&["--cluster-node-timeout", &timeout])
            .args(&["--cluster-replica-validity-factor", "0"])
            .args(&["--cluster-allow-replica-migration", "no"])
            // A replica that has been sent nothing is left out of `CLUSTER SLOTS`.
            .args(&["--repl-ping-replica-period", "1"]);
        builder.role = Role::ClusterNode;
        let count = SHARDS * (1 + options.replicas);
        let servers = Vec::from_iter((0..count).map(|_| builder.clone().start()));
        let ids = Vec::from_iter(servers.iter().map(|s| s.query(&["CLUSTER", "MYID"])));
        let this = Self { servers, ids };

        for (index, server) in this.servers.iter().enumerate() {
            server.run(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            if index < SHARDS {
                let slots = Vec::from_iter(SLOTS * index / SHARDS..SLOTS * (index + 1) / SHARDS);
                server.execute::<()>(redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots));
            }
            for [host, port] in this.servers[..index].iter().map(host_and_port) {
                server.run(&["CLUSTER", "MEET", &host, &port]);
            }
        }
        for (index, replica) in this.servers.iter().enumerate().skip(SHARDS) {
            let command = ["CLUSTER", "REPLICATE", &this.ids[index % SHARDS]];
            until_agreed("the replica knows its primary", || {
                replica.try_query::<()>(&command).is_ok()
            });
        }
        this.sync();
        this
    }

    pub fn url(&self) -> String {
        let seeds = addresses(&self.servers[..SHARDS]);
        self.servers[0].options.url("+cluster", &seeds, "")
    }

    /// The keys of all primaries together.
    pub fn keys(&self) -> Vec<String> {
        let primaries = up(&self.servers).filter(|server| server.is_primary());
        primaries.flat_map(RedisServer::keys).collect()
    }

    /// The slot of a key as it is stored, with its prefix.
    pub fn slot(&self, key: &str) -> u16 {
        self.any().query(&["CLUSTER", "KEYSLOT", key])
    }

    /// The primary that has `slot`.
    pub fn owner(&self, slot: u16) -> usize {
        let has_it = |member: &Member| member.slots.iter().any(|&(a, b)| (a..=b).contains(&slot));
        let mut members = self.view(self.any()).into_iter();
        let owner = members.find(|(_, member)| has_it(member));
        owner.expect("the slot has an owner").0
    }

    /// The servers that have slots.
    pub fn primaries(&self) -> Vec<usize> {
        let members = self.view(self.any()).into_iter();
        let primaries = members.filter(|(_, member)| !member.slots.is_empty());
        primaries.map(|(index, _)| index).collect()
    }

    pub fn replicas_of(&self, primary: usize) -> Vec<usize> {
        let members = self.view(self.any()).into_iter();
        let replicas = members.filter(|(_, member)| member.primary == Some(primary));
        replicas.map(|(index, _)| index).collect()
    }

    /// Waits until all nodes serve and agree, and the replicas have what their primaries have now.
    pub fn sync(&self) {
        self.settle();
        for (index, member) in self.view(self.any()) {
            let replica = &self.servers[index];
            let primary = member.primary.map(|primary| &self.servers[primary]);
            if let Some(primary) = primary.filter(|primary| primary.is_up() && replica.is_up()) {
                catch_up(replica, primary);
            }
        }
    }

    /// Has a replica take over from this primary in good order, and returns it.
    pub fn fail_over(&self, primary: usize) -> usize {
        let mut replicas = self.replicas_of(primary).into_iter();
        let heir = replicas.find(|&index| self.servers[index].is_up());
        let heir = heir.expect("a running replica");
        // An attempt lapses after five seconds, and another order would start it over.
        let mut ordered: Option<std::time::Instant> = None;
        until_agreed("the replica takes over", || {
            if ordered.is_none_or(|at| at.elapsed().as_secs() > 5) {
                ordered = Some(std::time::Instant::now());
                let _ = self.servers[heir].try_query::<()>(&["CLUSTER", "FAILOVER"]);
            }
            self.servers[heir].is_primary()
        });
        self.sync();
        heir
    }

    /// Kills this primary, and returns the replica that is elected in its place.
    pub fn kill_primary(&mut self, primary: usize) -> usize {
        self.servers[primary].stop();
        self.successor_of(primary)
    }

    /// Waits until another server of this one's shard is its primary, and returns it.
    pub fn successor_of(&self, old: usize) -> usize {
        let heir = || {
            let mut shard = (old % SHARDS..self.servers.len()).step_by(SHARDS);
            shard.find(|&i| i != old && self.servers[i].is_up() && self.servers[i].is_primary())
        };
        until_agreed("a replica is elected", || heir().is_some());
        self.settle();
        heir().unwrap()
    }

    /// Starts a node afresh. It remembers its place in the cluster, and none of its keys.
    pub fn restart(&mut self, index: usize) {
        self.servers[index].restart();
        self.sync();
    }

    /// Begins to move a slot to another primary. No key has moved yet.
    pub fn begin_move(&self, slot: u16, to: usize) -> SlotMove<'_> {
        let from = self.owner(slot);
        assert_ne!(from, to, "the slot is there already");
        let moving = SlotMove {
            cluster: self,
            slot: slot.to_string(),
            from,
            to,
        };
        moving.set(to, "IMPORTING", from);
        moving.set(from, "MIGRATING", to);
        moving
    }

    pub fn move_slot(&self, slot: u16, to: usize) {
        self.begin_move(slot, to).finish();
    }

    fn any(&self) -> &RedisServer {
        up(&self.servers).next().expect("a running node")
    }

    fn settle(&self) {
        until_agreed("the cluster serves and agrees", || {
            let first = self.view(self.any());
            let has_a_role = |m: &Member| m.primary.is_some() || !m.slots.is_empty();
            let is_placed = |(index, server): (usize, &RedisServer)| {
                !server.is_up() || first.get(&index).is_some_and(has_a_role)
            };
            self.servers.iter().enumerate().all(is_placed)
                && up(&self.servers).all(|server| {
                    let info: String = server.query(&["CLUSTER", "INFO"]);
                    info.contains("cluster_state:ok") && self.view(server) == first
                })
        });
    }

    fn view(&self, server: &RedisServer) -> BTreeMap<usize, Member> {
        let index = |id: &str| self.ids.iter().position(|known| known == id);
        let range = |text: &&str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some((first.parse().ok()?, last.parse().ok()?))
        };
        let member = |line: &str| {
            let fields = Vec::from_iter(line.split(' '));
            let member = Member {
                primary: index(fields.get(3)?),
                slots: fields.get(8..)?.iter().filter_map(range).collect(),
            };
            Some((index(fields[0])?, member))
        };
        let nodes: String = server.query(&["CLUSTER", "NODES"]);
        nodes.lines().filter_map(member).collect()
    }
}

/// A slot on its way from one primary to another.
#[must_use]
pub struct SlotMove<'a> {
    cluster: &'a Cluster,
    slot: String,
    from: usize,
    to: usize,
}

impl SlotMove<'_> {
    /// The slot's keys that have yet to move.
    pub fn keys_left(&self) -> Vec<Vec<u8>> {
        self.cluster.servers[self.from].query(&["CLUSTER", "GETKEYSINSLOT", &self.slot, "1000"])
    }

    pub fn move_key(&self, key: impl AsRef<[u8]>) {
        let servers = &self.cluster.servers;
        let mut command = redis::cmd("MIGRATE");
        command.arg(&host_and_port(&servers[self.to]));
        command.arg(key.as_ref()).arg(0).arg(10_000);
        if let Some(password) = &servers[self.to].options.password {
            command.arg("AUTH").arg(password);
        }
        servers[self.from].execute::<()>(&command);
    }

    /// Moves the remaining keys, and hands the slot over.
    pub fn finish(self) {
        until_agreed("the slot is empty", || {
            let keys = self.keys_left();
            keys.iter().for_each(|key| self.move_key(key));
            keys.is_empty()
        });
        let mut primaries = self.cluster.primaries();
        primaries.sort_by_key(|&index| (index != self.to, index != self.from));
        for index in primaries {
            if self.cluster.servers[index].is_up() {
                self.set(index, "NODE", self.to);
            }
        }
        self.cluster.settle();
    }

    fn set(&self, on: usize, state: &str, node: usize) {
        let Cluster { servers, ids } = self.cluster;
        servers[on].run(&["CLUSTER", "SETSLOT", &self.slot, state, &ids[node]]);
    }
}
