//! The entries of one lock, read as a wait queue. It does no I/O.
//!
//! The entries are in the order in which they were created, as in etcd's own lock. The holders are the
//! entries at the front that have the first one's mode, up to as many as that mode allows. A new entry
//! always joins at the back, and none changes its mode, so a holder stays one until it is deleted.

use prost::bytes::Bytes;

use super::format::{Entry, split};
use super::proto::KeyValue;
use crate::types::options::Mode;
use crate::types::status::Holder;

pub(super) struct Queue(Vec<Entry>);

impl Queue {
    /// `stored` may also have keys that lie deeper in the directory. They belong to other locks.
    pub(super) fn new(directory: &Bytes, stored: Vec<KeyValue>) -> Self {
        let direct = (stored.into_iter()).filter(|it| split(&it.key).0 == directory);
        Self::of(direct.filter_map(Entry::parse).collect())
    }

    pub(super) fn of(mut entries: Vec<Entry>) -> Self {
        entries.sort_by_key(|entry| entry.create_revision);
        Self(entries)
    }

    pub(super) fn find(&self, key: &Bytes) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.key == key)
    }

    pub(super) fn holders(&self) -> &[Entry] {
        let mode = self.0.first().map_or(Mode::Exclusive, Entry::mode);
        let same_mode = self.0.iter().take_while(|entry| entry.mode() == mode);
        &self.0[..same_mode.take(mode.capacity()).count()]
    }

    pub(super) fn waiters(&self) -> &[Entry] {
        &self.0[self.holders().len()..]
    }

    pub(super) fn is_holder(&self, key: &Bytes) -> bool {
        self.holders().iter().any(|entry| entry.key == key)
    }

    /// Whether a new entry with this mode would be a holder.
    pub(super) fn has_room_for(&self, mode: Mode) -> bool {
        self.0.len() < mode.capacity() && self.0.iter().all(|entry| entry.mode() == mode)
    }

    /// The process of the first holder that names one.
    pub(super) fn first_holder(&self) -> Option<Holder> {
        let value = self.holders().iter().find_map(|it| it.value.as_ref())?;
        Some(value.holder.clone())
    }

    /// Applies the deletion that a watch has reported, and returns whether that removed an entry. An
    /// entry stays if it was created again after that deletion.
    pub(super) fn remove(&mut self, deleted: &KeyValue) -> bool {
        let before = self.0.len();
        (self.0).retain(|it| it.key != deleted.key || it.create_revision > deleted.mod_revision);
        self.0.len() < before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEASE: i64 = 0x1f;

    fn stored(name: &str, mode: &str, revision: i64) -> KeyValue {
        KeyValue {
            key: format!("a/{name}").into(),
            create_revision: revision,
            mod_revision: revision,
            value: format!("{mode} held 0 1 host").into(),
            lease: LEASE,
        }
    }

    /// Each entry is a name and a mode. They are created in this order, and read in the reverse.
    fn queue(entries: &[(&str, &str)]) -> Queue {
        let entries = (entries.iter().zip(1..)).map(|((name, mode), at)| stored(name, mode, at));
        let mut entries = Vec::from_iter(entries);
        entries.reverse();
        Queue::new(&"a/".into(), entries)
    }

    #[test]
    fn readers_hold_up_to_the_first_writer() {
        let queue = queue(&[
            ("dl1-a", "s"),
            ("dl1-b", "s"),
            ("dl1-c", "x"),
            ("dl1-d", "s"),
        ]);
        assert_eq!((queue.holders().len(), queue.waiters().len()), (2, 2));
        assert!(queue.is_holder(&"a/dl1-b".into()) && !queue.has_room_for(Mode::Shared));
    }

    #[test]
    fn permits_admit_their_number_and_no_other() {
        let one = queue(&[("dl1-a", "p2")]);
        assert!(one.has_room_for(Mode::Permits(2)) && !one.has_room_for(Mode::Permits(3)));
        let three = queue(&[("dl1-a", "p2"), ("dl1-b", "p2"), ("dl1-c", "p2")]);
        assert_eq!(three.holders().len(), 2);
    }

    #[test]
    fn an_entry_that_cannot_be_read_excludes_everyone() {
        for foreign in [("1f", "s"), ("dl2-a", "s"), ("dl1-a", "é"), ("dl1-a", "p0")] {
            let queue = queue(&[foreign, ("dl1-b", "s")]);
            assert_eq!((queue.holders().len(), queue.first_holder()), (1, None));
        }
    }

    #[test]
    fn other_data_and_deeper_locks_are_not_entries() {
        let queue = queue(&[
            ("b/dl1-a", "x"),
            ("b/1f", "x"),
            ("2f", "x"),
            ("%dl1-a", "x"),
        ]);
        assert!(queue.has_room_for(Mode::Exclusive));
    }

    #[test]
    fn a_deletion_from_before_an_entrys_creation_leaves_it() {
        let mut queue = Queue::new(&"a/".into(), vec![stored("dl1-a", "x", 5)]);
        assert!(!queue.remove(&stored("dl1-a", "x", 4)));
        assert!(queue.remove(&stored("dl1-a", "x", 6)));
    }
}
