//! Three etcd members that elect a leader, and whose links to each other can be cut.

use std::fs::File;
use std::net::SocketAddr;
use std::process::Stdio;

use super::{INSTALL_HINT, ServerEnv, etcd, missing};
use crate::port::ReservedPort;
use crate::process::{Process, read_log};
use crate::proxy::Proxy;
use crate::wait::wait_for_servers;

/// What happens to one member.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outage {
    /// It is killed, and later restarts with its data.
    Kill,
    /// It is stopped with SIGSTOP. A leader later resumes believing that it still leads.
    Freeze,
    /// It runs and serves its clients, but cannot reach the other members, nor they it.
    CutOff,
}

/// A running cluster, which is stopped on drop. Members are named by their index.
pub struct EtcdCluster {
    processes: Vec<Process>,
    members: Vec<Member>,
}

struct Member {
    env: ServerEnv,
    peer_port: ReservedPort,
    /// The other members reach `peer_port` through this.
    peer_proxy: Proxy,
}

impl Member {
    fn new() -> Self {
        let peer_port = ReservedPort::for_server();
        Self {
            env: ServerEnv::new(None),
            peer_proxy: Proxy::start(peer_port.address()),
            peer_port,
        }
    }

    fn peer_url(&self) -> String {
        format!("http://{}", self.peer_proxy.address())
    }

    /// Its own id and that of its leader, if it is in touch with a majority.
    fn status(&self) -> Option<(String, String)> {
        etcd::is_listening(self.env.port.address()).then_some(())?;
        let ask = |arguments: &[&str]| {
            let options = ["--command-timeout=1s", "-w", "fields"];
            etcd::ask(&self.env, &[arguments, &options].concat()).ok()
        };
        ask(&["get", "ready"])?;
        let fields = ask(&["endpoint", "status"])?;
        let field = |name| fields.lines().find_map(|line| line.strip_prefix(name));
        let (own, leader) = (field("\"MemberID\" : ")?, field("\"Leader\" : ")?);
        Some((own.to_owned(), leader.to_owned()))
    }
}

impl EtcdCluster {
    pub const SIZE: usize = 3;

    /// Returns once there is a leader.
    pub fn start() -> Self {
        let mut this = Self {
            processes: Vec::new(),
            members: Vec::from_iter((0..Self::SIZE).map(|_| Member::new())),
        };
        this.processes = (0..Self::SIZE).map(|index| this.launch(index)).collect();
        this.leader();
        this
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        let members = self.members.iter();
        members.map(|member| member.env.port.address()).collect()
    }

    /// A URL that names every member, beginning with `first`.
    pub fn url_from(&self, first: usize) -> String {
        let mut hosts = Vec::from_iter(self.addresses().iter().map(SocketAddr::to_string));
        hosts.rotate_left(first);
        format!("etcd://{}", hosts.join(","))
    }

    /// Every key that the cluster has.
    pub fn keys(&self) -> Vec<String> {
        etcd::keys_under(&self.members[0].env, "")
    }

    /// Waits until every member follows one leader, and returns that.
    pub fn leader(&mut self) -> usize {
        self.leader_without(None)
    }

    /// Returns once the other two members have a leader of their own.
    pub fn begin(&mut self, outage: Outage, index: usize) {
        match outage {
            Outage::Kill => self.processes[index].kill(),
            Outage::Freeze => self.processes[index].freeze(),
            Outage::CutOff => {
                // A member names its own URL in the head of each request to another.
                let sender = self.members[index].peer_url();
                (self.members.iter()).for_each(|it| it.peer_proxy.refuse_requests_with(&sender));
                self.members[index].peer_proxy.refuse();
            }
        }
        self.leader_without(Some(index));
    }

    /// Returns once the member has joined the others again.
    pub fn end(&mut self, outage: Outage, index: usize) {
        match outage {
            Outage::Kill => self.processes[index] = self.launch(index),
            Outage::Freeze => self.processes[index].thaw(),
            Outage::CutOff => self.members.iter().for_each(|it| it.peer_proxy.heal()),
        }
        self.leader();
    }

    fn leader_without(&mut self, absent: Option<usize>) -> usize {
        let present = Vec::from_iter((0..Self::SIZE).filter(|&index| Some(index) != absent));
        let mut leader = None;
        wait_for_servers("the cluster has a leader", || {
            let statuses = present.iter().map(|&index| {
                let member = &self.members[index];
                let log = || read_log(&member.env.path("server.log"));
                let exit_status = self.processes[index].exit_status();
                assert_eq!(exit_status, None, "{INSTALL_HINT}\n{}", log());
                member.status()
            });
            leader = statuses.collect::<Option<Vec<_>>>().and_then(|statuses| {
                let is_followed = |id: &String| statuses.iter().all(|(_, leader)| leader == id);
                statuses.iter().position(|(id, _)| is_followed(id))
            });
            leader.is_some()
        });
        present[leader.expect("the wait has found one")]
    }

    fn launch(&self, index: usize) -> Process {
        let member = &self.members[index];
        let all = (0..).zip(&self.members);
        let all = Vec::from_iter(all.map(|(index, it)| format!("m{index}={}", it.peer_url())));
        let listen = format!("http://{}", member.peer_port.address());
        let log = File::create(member.env.path("server.log")).expect("create the server's log");
        let mut command = etcd::command(&member.env);
        command.args(["--name", &format!("m{index}")]);
        command.args(["--listen-peer-urls", &listen]);
        command.args(["--initial-advertise-peer-urls", &member.peer_url()]);
        command.args(["--initial-cluster", &all.join(",")]);
        command.stderr(log.try_clone().expect("clone the log"));
        let spawned = Process::spawn(command.stdin(Stdio::null()).stdout(log));
        spawned.unwrap_or_else(|error| missing(command.get_program(), error))
    }
}
