//! What the tests of etcd share.

use std::io::{Read, Write};
use std::net::TcpStream;

use distlock::Locker;
use distlock_test_support::{Proxy, Space, Store, connect};

/// Only a request that writes an exclusive holder's entry contains this.
pub const ACQUIRE: &str = "x held ";

/// A space with one locker that goes through a proxy, and one that does not.
pub struct Faulty {
    pub faulty: Locker,
    pub direct: Locker,
    pub proxy: Proxy,
    pub space: Space,
}

impl Faulty {
    pub async fn start() -> Self {
        Self::on(Store::Etcd.shared()).await
    }

    pub async fn on(space: Space) -> Self {
        let proxy = Proxy::start(space.address());
        Self {
            faulty: connect(&space.url_via(proxy.address())).await,
            direct: connect(&space.url()).await,
            proxy,
            space,
        }
    }
}

/// The keys of the space's holders and waiters, without its tombstones.
pub fn entries(space: &Space) -> Vec<String> {
    let keys = space.locks().into_iter();
    keys.filter(|key| key.contains('/')).collect()
}

/// The values of one field in the output of an `etcdctl` command.
pub fn fields(space: &Space, arguments: &[&str], name: &str) -> Vec<i64> {
    let output = space.etcdctl(&[arguments, &["-w", "fields"]].concat());
    let start = format!("\"{name}\" : ");
    let values = output.lines().filter_map(|line| line.strip_prefix(&start));
    values.map(|value| value.parse().unwrap()).collect()
}

/// The id of the lease of each key in the space.
pub fn leases_in_use(space: &Space) -> Vec<i64> {
    let prefix = format!("{}:", space.name);
    fields(space, &["get", "--prefix", &prefix], "Lease")
}

/// The sum of the server's metrics whose lines begin with `start`.
pub fn metric(space: &Space, start: &str) -> u64 {
    let (mut stream, mut text) = (TcpStream::connect(space.address()).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut text).unwrap();
    let lines = Vec::from_iter(text.lines().filter(|line| line.starts_with(start)));
    assert!(!lines.is_empty(), "the server has no metric {start}");
    let value = |line: &&str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64;
    lines.iter().map(value).sum()
}

/// How many transactions the server has been sent. A batch counts as one.
pub fn transactions(space: &Space) -> u64 {
    metric(space, r#"grpc_server_started_total{grpc_method="Txn""#)
}

pub fn watches(space: &Space) -> u64 {
    metric(space, "etcd_debugging_mvcc_watcher_total")
}
