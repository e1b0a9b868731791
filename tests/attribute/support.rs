//! Lockers, and values that record when they are dropped.

use std::sync::{Arc, Mutex};

use distlock::Locker;
use tokio::sync::OnceCell;

/// A locker on a store that no other test shares.
pub async fn locker() -> Locker {
    Locker::connect("memory://").await.unwrap()
}

/// The global locker. Tests share it, so each uses keys of its own.
pub async fn global() -> &'static Locker {
    static SET: OnceCell<()> = OnceCell::const_new();
    SET.get_or_init(|| async { distlock::set_global(locker().await).unwrap() })
        .await;
    distlock::global().unwrap()
}

pub async fn is_held(locks: &Locker, key: &str) -> bool {
    locks.status(key).await.unwrap().is_some()
}

pub fn require_send<T: Send>(value: T) -> T {
    value
}

/// Events in the order that they happened.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<&'static str>>>);

impl Log {
    pub fn push(&self, event: &'static str) {
        self.0.lock().unwrap().push(event);
    }

    pub fn take(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub fn log_on_drop(&self, name: &'static str) -> LogOnDrop {
        LogOnDrop {
            name,
            log: self.clone(),
        }
    }
}

/// Logs its name when it is dropped. It is neither `Clone` nor `Debug`.
pub struct LogOnDrop {
    pub name: &'static str,
    log: Log,
}

impl Drop for LogOnDrop {
    fn drop(&mut self) {
        self.log.push(self.name);
    }
}

/// The keys that are held now, in order.
pub async fn held_keys(locks: &Locker) -> Vec<String> {
    let held = locks.list("").await.unwrap();
    held.into_iter().map(|status| status.key).collect()
}
