//! Three ZooKeeper servers that elect a leader.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use super::{INSTALL_HINT, ServerEnv, missing, zookeeper};
use crate::port::ReservedPort;
use crate::process::{Process, read_log};
use crate::wait::wait_for_servers;

const SIZE: usize = 3;
/// The limits are in ticks. A follower has 10 s to join a leader, and leaves one after 2 s of
/// silence.
const LIMITS: &str = "initLimit=40\nsyncLimit=8\n";

/// A running ensemble, which is stopped on drop. Starting it, or disturbing its leader, returns
/// once there is a leader that the others follow.
pub struct Ensemble {
    processes: Vec<Process>,
    envs: Vec<ServerEnv>,
    _peer_ports: [[ReservedPort; 2]; SIZE],
}

impl Ensemble {
    pub fn start() -> Self {
        let peer_ports = [(); SIZE].map(|()| [(); 2].map(|()| ReservedPort::for_server()));
        let mut shared = LIMITS.to_owned();
        for (id, [peers, elections]) in (1..).zip(&peer_ports) {
            let (peers, elections) = (peers.address(), elections.address().port());
            shared += &format!("server.{id}={peers}:{elections}\n");
        }
        let envs = Vec::from_iter((1..=SIZE).map(|id| {
            let env = ServerEnv::new(None);
            zookeeper::configure(&env, &shared);
            fs::create_dir(env.path("data")).expect("make a directory");
            fs::write(env.path("data/myid"), id.to_string()).expect("write the server's id");
            env
        }));
        let mut this = Self {
            processes: envs.iter().map(launch).collect(),
            envs,
            _peer_ports: peer_ports,
        };
        this.leader_without(None);
        this
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.envs.iter().map(|env| env.port.address()).collect()
    }

    /// The children of `root`. There is one for each lock.
    pub fn locks(&self, root: &str) -> Vec<String> {
        zookeeper::locks_under(&self.envs[0], root)
    }

    /// Kills the leader, and restarts it with its data once another has been elected.
    pub fn kill_and_restart_leader(&mut self) {
        let old = self.leader_without(None);
        self.processes[old].kill();
        self.leader_without(Some(old));
        self.processes[old] = launch(&self.envs[old]);
        self.leader_without(None);
    }

    /// Freezes the leader until another has been elected. It resumes believing that it still leads.
    pub fn freeze_leader_until_replaced(&mut self) {
        let old = self.leader_without(None);
        self.processes[old].freeze();
        self.leader_without(Some(old));
        self.processes[old].thaw();
        self.leader_without(None);
    }

    /// Waits until one server leads and the rest follow, apart from `absent`.
    fn leader_without(&mut self, absent: Option<usize>) -> usize {
        let present = Vec::from_iter((0..SIZE).filter(|&index| Some(index) != absent));
        let mut leader = 0;
        wait_for_servers("the ensemble has a leader", || {
            // Each status request costs a server a connection and a thread.
            std::thread::sleep(Duration::from_millis(200));
            let mut followers = 0;
            let mut leaders = 0;
            for &index in &present {
                let env = &self.envs[index];
                let log = || read_log(&env.path("server.log"));
                assert_eq!(
                    self.processes[index].exit_status(),
                    None,
                    "{INSTALL_HINT}\n{}",
                    log()
                );
                let status = status(env).unwrap_or_default();
                followers += usize::from(status.contains("Mode: follower"));
                if status.contains("Mode: leader") {
                    (leader, leaders) = (index, leaders + 1);
                }
            }
            leaders == 1 && followers == present.len() - 1
        });
        leader
    }
}

fn launch(env: &ServerEnv) -> Process {
    let log = File::create(env.path("server.log")).expect("create the server's log");
    let mut command = zookeeper::command(env, "quorum.QuorumPeerMain");
    command.stderr(log.try_clone().expect("clone the log"));
    let spawned = Process::spawn(command.stdin(Stdio::null()).stdout(log));
    spawned.unwrap_or_else(|error| missing(command.get_program(), error))
}

fn status(env: &ServerEnv) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(env.port.address())?;
    stream.set_read_timeout(Some(Duration::from_secs(1)))?;
    stream.write_all(b"srvr")?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    Ok(text)
}
