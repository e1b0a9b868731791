//! The ways in which a Redis server restarts.

use distlock_test_support::RedisServer;

use super::redis::Grace;
use super::{Target, holders};
use crate::clock::now;
use crate::history::KeyLoss;

/// Enough for the loading to take most of a `ttl`.
const FILLERS: usize = 3000;

/// Restarts it with so much data that it answers `LOADING` for a while. The data is in the slot of
/// `tag`, and stays until [`remove_fillers`].
pub fn slowly(server: &mut RedisServer, tag: &str) {
    let mut fill = redis::cmd("MSET");
    for key in fillers(tag) {
        fill.arg(key).arg("filler");
    }
    server.execute::<()>(&fill);
    server.restart_with_data(&RedisServer::SLOW_LOADING);
}

pub fn remove_fillers(primary: &RedisServer, tag: &str) {
    let removed: usize = primary.execute(redis::cmd("DEL").arg(Vec::from_iter(fillers(tag))));
    assert_eq!(removed, FILLERS, "the restart lost data");
}

fn fillers(tag: &str) -> impl Iterator<Item = String> {
    (0..FILLERS).map(move |index| format!("{{{tag}}}{index}"))
}

/// Restarts the first `count` servers with no data. A holder is lost if one of them had it, and
/// those that are left with it are no majority. Under `restart_grace`, no loss counts.
pub fn empty(
    servers: &mut [&mut RedisServer],
    count: usize,
    grace: Grace,
    target: &Target,
) -> Vec<KeyLoss> {
    let majority = servers.len() / 2 + 1;
    let (victims, others) = servers.split_at_mut(count);
    if grace == Grace::On {
        victims.iter_mut().for_each(|server| server.restart());
        return Vec::new();
    }
    let lists = victims.iter().map(|server| holders::pause_and_list(server));
    let mut lost = lists.reduce(|a, b| &a | &b).unwrap_or_default();
    let kept = Vec::from_iter(others.iter().map(|server| holders::list(server)));
    lost.retain(|holder| kept.iter().filter(|list| list.contains(holder)).count() < majority);

    let after = now();
    victims.iter_mut().for_each(|server| server.restart());
    let by = now();
    let losses = lost.into_iter().map(|it| it.lost(target, after, by));
    losses.flatten().collect()
}
