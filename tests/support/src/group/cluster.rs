//! A Redis Cluster of three shards.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{GroupOptions, addresses, host_and_port, up, wait_for_replica};
use crate::launch::{RedisServerBuilder, Role};
use crate::redis_server::RedisServer;
use crate::wait::wait_for_servers;

const SHARDS: usize = 3;
const SLOTS: usize = 16384;
const FULL_COVERAGE: &str = "cluster-require-full-coverage";

pub struct Cluster {
    /// The first three start as the primaries, and server `i` belongs to shard `i % 3`.
    pub servers: Vec<RedisServer>,
    ids: Vec<String>,
}

/// One line of `CLUSTER NODES`: what one node knows about another.
#[derive(Debug, PartialEq)]
struct Member {
    /// The index of its primary, if it is a replica.
    primary: Option<usize>,
    slots: Vec<(u16, u16)>,
}

impl Cluster {
    /// Starts a cluster with no replicas.
    pub fn start() -> Self {
        Self::start_with(&GroupOptions::steady())
    }

    /// Starts a cluster, and returns once it accepts writes.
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
        let servers = Vec::from_iter((0..count).map(|index| start_node(&builder, index)));
        let ids = Vec::from_iter(servers.iter().map(|s| s.query(&["CLUSTER", "MYID"])));
        let this = Self { servers, ids };

        for (index, server) in this.servers.iter().enumerate() {
            let slots = match index < SHARDS {
                true => SLOTS * index / SHARDS..SLOTS * (index + 1) / SHARDS,
                false => 0..0,
            };
            reset_node(server, slots);
            server.run(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            for [host, port] in this.servers[..index].iter().map(host_and_port) {
                server.run(&["CLUSTER", "MEET", &host, &port]);
            }
        }
        for (index, replica) in this.servers.iter().enumerate().skip(SHARDS) {
            let command = ["CLUSTER", "REPLICATE", &this.ids[index % SHARDS]];
            wait_for_servers("the replica knows its primary", || {
                replica.try_query::<()>(&command).is_ok()
            });
        }
        this.sync();
        for server in &this.servers {
            server.run(&["CONFIG", "SET", FULL_COVERAGE, "yes"]);
        }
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
        self.wait_until_stable();
        for (index, member) in self.view(self.any()) {
            let replica = &self.servers[index];
            let primary = member.primary.map(|primary| &self.servers[primary]);
            if let Some(primary) = primary.filter(|primary| primary.is_up() && replica.is_up()) {
                wait_for_replica(replica, primary);
            }
        }
    }

    /// Runs a manual failover from this primary to one of its replicas, and returns that replica.
    pub fn fail_over(&self, primary: usize) -> usize {
        let mut replicas = self.replicas_of(primary).into_iter();
        let successor = replicas.find(|&index| self.servers[index].is_up());
        let successor = successor.expect("a running replica");
        // An attempt times out after five seconds. A second command before then would restart it.
        let mut ordered: Option<std::time::Instant> = None;
        wait_for_servers("the replica takes over", || {
            if ordered.is_none_or(|at| at.elapsed().as_secs() > 5) {
                ordered = Some(std::time::Instant::now());
                let _ = self.servers[successor].try_query::<()>(&["CLUSTER", "FAILOVER"]);
            }
            self.servers[successor].is_primary()
        });
        self.sync();
        successor
    }

    /// Kills this primary, and returns the replica that is elected in its place.
    pub fn kill_primary(&mut self, primary: usize) -> usize {
        self.servers[primary].stop();
        self.successor_of(primary)
    }

    /// Waits until another server of this one's shard is its primary, and returns it.
    pub fn successor_of(&self, old: usize) -> usize {
        let successor = || {
            let mut shard = (old % SHARDS..self.servers.len()).step_by(SHARDS);
            shard.find(|&i| i != old && self.servers[i].is_up() && self.servers[i].is_primary())
        };
        wait_for_servers("a replica is elected", || successor().is_some());
        self.wait_until_stable();
        successor().unwrap()
    }

    /// Restarts a node. It keeps its role and its slots, and loses its keys.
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

    fn wait_until_stable(&self) {
        wait_for_servers("the cluster serves and agrees", || {
            let first = self.view(self.any());
            let has_a_role = |m: &Member| m.primary.is_some() || !m.slots.is_empty();
            let is_placed = |(index, server): (usize, &RedisServer)| {
                !server.is_up() || first.get(&index).is_some_and(has_a_role)
            };
            self.servers.iter().enumerate().all(is_placed)
                && up(&self.servers).all(|server| is_ok(server) && self.view(server) == first)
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

/// Starts a node that already considers the cluster to be up.
///
/// Redis does not let a node that starts as a primary go from `cluster_state:fail` to `ok` in its
/// first two seconds, and every test on a cluster would wait for that. The rule does not apply to a
/// replica. So the node starts as the replica of a made-up primary that has every slot and no
/// address, and [`reset_node`] then makes it an ordinary node.
fn start_node(builder: &RedisServerBuilder, index: usize) -> RedisServer {
    let (own, primary) = (format!("{:02x}", index + 1).repeat(20), "f".repeat(40));
    let nodes = format!(
        "{own} :0@0 myself,slave {primary} 0 0 0 connected\n\
         {primary} :0@0 master,noaddr - 0 0 0 disconnected 0-16383\n\
         vars currentEpoch 0 lastVoteEpoch 0\n"
    );
    builder.clone().start_with_file("nodes.conf", &nodes)
}

/// Makes a node from [`start_node`] a primary that has `slots` and knows no other node.
///
/// A node with slots stays in the state `ok`, because it gets them in the same transaction, and
/// because it is told not to require the other slots to be served.
fn reset_node(server: &RedisServer, slots: Range<usize>) {
    // Valkey marks a primary without an address as failed, so there the two seconds must pass.
    wait_for_servers("the node is up", || {
        is_ok(server) || (server.query::<String>(&["CLUSTER", "NODES"])).contains(",fail,")
    });
    server.run(&["CONFIG", "SET", FULL_COVERAGE, "no"]);
    let mut transaction = redis::pipe();
    transaction.atomic().cmd("CLUSTER").arg("RESET");
    if !slots.is_empty() {
        let slots = Vec::from_iter(slots);
        transaction.cmd("CLUSTER").arg("ADDSLOTS").arg(slots);
    }
    let reply = transaction.exec(&mut server.new_connection());
    reply.expect("reset the node");
}

fn is_ok(server: &RedisServer) -> bool {
    let info: String = server.query(&["CLUSTER", "INFO"]);
    info.contains("cluster_state:ok")
}

/// A slot that is being migrated from one primary to another.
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

    /// Moves the remaining keys, and assigns the slot to its new primary.
    pub fn finish(self) {
        wait_for_servers("the slot is empty", || {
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
        self.cluster.wait_until_stable();
    }

    fn set(&self, on: usize, state: &str, node: usize) {
        let Cluster { servers, ids } = self.cluster;
        servers[on].run(&["CLUSTER", "SETSLOT", &self.slot, state, &ids[node]]);
    }
}
