//! Makes the names of one `Locker`'s keys.
//!
//! An entry's name is used again by later handles of the same lock. etcd keeps each deleted key in its
//! index until the next compaction, and a read of a directory visits them all. With a new name for each
//! acquire, a busy lock would become slower with every use.
//!
//! # Invariants
//!
//! - No two [`EntryName`]s that exist at the same time are equal.
//! - A name is used again only if its last handle is known to have left no entry, and no request that
//!   could still create one. Otherwise the *generation* in every later name is higher.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use prost::bytes::Bytes;
use sha2::{Digest, Sha256};

use super::format::{Entry, VERSION, split};

pub(super) struct Names {
    pub(super) prefix: String,
    /// The name of each of our entries begins with this, and that of no other `Locker` does.
    own_start: String,
    in_use: Arc<Mutex<InUse>>,
}

#[derive(Default)]
struct InUse {
    generation: u64,
    keys: HashSet<Bytes>,
}

/// The right to use one entry's key, until this is dropped.
pub(super) struct EntryName {
    pub(super) key: Bytes,
    is_reusable: AtomicBool,
    in_use: Arc<Mutex<InUse>>,
}

impl Names {
    pub(super) fn new(prefix: String) -> Self {
        Self {
            prefix,
            own_start: format!("{VERSION}-{}-", uuid::Uuid::new_v4().simple()),
            in_use: Arc::default(),
        }
    }

    pub(super) fn directory(&self, key: &str) -> Bytes {
        format!("{}{key}/", self.prefix).into()
    }

    /// A name in the directory of `key` that no entry has.
    pub(super) fn entry(&self, key: &str) -> EntryName {
        let (mut in_use, mut number) = (self.in_use.lock(), 0_usize);
        let (prefix, start, generation) = (&self.prefix, &self.own_start, in_use.generation);
        loop {
            let key = Bytes::from(format!("{prefix}{key}/{start}{generation:x}-{number:x}"));
            if in_use.keys.insert(key.clone()) {
                return EntryName {
                    key,
                    is_reusable: AtomicBool::new(true),
                    in_use: self.in_use.clone(),
                };
            }
            number += 1;
        }
    }

    pub(super) fn is_own(&self, entry: &Entry) -> bool {
        split(&entry.key).1.starts_with(self.own_start.as_bytes())
    }

    /// The key whose existence forbids the creation of `entry`. It is in no lock's directory.
    pub(super) fn tombstone(&self, entry: &Bytes) -> Bytes {
        let digest = hex::encode(&Sha256::digest(entry)[..16]);
        format!("{}%{VERSION}-{digest}", self.prefix).into()
    }

    /// A key under the prefix that is never written.
    pub(super) fn unused(&self) -> Bytes {
        format!("{}%{VERSION}", self.prefix).into()
    }
}

impl EntryName {
    pub(super) fn set_reusable(&self, is_reusable: bool) {
        self.is_reusable.store(is_reusable, SeqCst);
    }
}

impl Drop for EntryName {
    fn drop(&mut self) {
        let mut in_use = self.in_use.lock();
        in_use.generation += u64::from(!*self.is_reusable.get_mut());
        in_use.keys.remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use super::Names;

    #[test]
    fn a_name_is_used_again_only_once_it_is_known_to_be_free() {
        let names = Names::new(String::new());
        let first = names.entry("a");
        let key = first.key.clone();
        assert_ne!(names.entry("a").key, key);
        drop(first);
        let second = names.entry("a");
        assert_eq!(second.key, key);
        second.set_reusable(false);
        drop(second);
        assert_ne!(names.entry("a").key, key);
    }

    #[test]
    fn entries_of_two_locks_have_different_tombstones() {
        let names = Names::new(String::new());
        let [a, b] = ["a", "b"].map(|key| names.tombstone(&names.entry(key).key));
        assert_ne!(a, b);
    }
}
