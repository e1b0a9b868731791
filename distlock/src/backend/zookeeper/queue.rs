//! The children of a lock node, read as a wait queue. It does no I/O.
//!
//! A child is named `<mode>_<owner token>_<pid>_<host>_<sequence>`. The mode is `x` for exclusive,
//! `s` for shared, or `p<N>` for one of N permits. The server adds the sequence number.
//!
//! The holders are the children at the front that have the first child's mode, up to as many as
//! that mode allows. A new child always joins at the back, so a holder stays one until it is
//! deleted.

use crate::types::options::Mode;
use crate::types::status::Holder;

/// One child.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) name: String,
    mode: Mode,
    pub(super) sequence: i32,
}

/// The name of a new child, up to the sequence number that the server adds.
pub(super) fn child_name_prefix(mode: Mode, owner_token: &str) -> String {
    let mode = mode.stored_name();
    let Holder { host, pid } = Holder::this_process();
    // A `_` would split the field, and a `/` would split the path.
    let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    format!("{mode}_{owner_token}_{pid}_{host}_")
}

impl Entry {
    /// A name in another format is read in the way that excludes the most. An unknown mode counts
    /// as exclusive, and a child without a sequence number goes to the front.
    pub(super) fn parse(name: String) -> Self {
        let mode = match name.split('_').next().and_then(|it| it.split_at_checked(1)) {
            Some(("s", "")) => Mode::Shared,
            Some(("p", permits)) => permits.parse().map_or(Mode::Exclusive, Mode::Permits),
            _ => Mode::Exclusive,
        };
        let sequence = name.rsplit('_').next().and_then(|it| it.parse().ok());
        Self {
            mode,
            sequence: sequence.unwrap_or(-1),
            name,
        }
    }

    /// Whether the server's 32-bit counter had run out when this child was created. Its sequence
    /// number then says nothing about its order.
    pub(super) fn has_overflowed(&self) -> bool {
        !(0..i32::MAX).contains(&self.sequence)
    }

    pub(super) fn holder(&self) -> Option<Holder> {
        let mut fields = self.name.split('_').skip(2);
        Some(Holder {
            pid: fields.next()?.parse().ok()?,
            host: fields.next()?.to_owned(),
        })
    }
}

/// The children of one lock node at one moment, in the order of their sequence numbers.
pub(super) struct Queue {
    entries: Vec<Entry>,
    holder_count: usize,
}

/// What a waiter watches.
#[derive(Debug, PartialEq)]
pub(super) enum WatchTarget<'a> {
    /// The nearest child ahead of the waiter that cannot hold the key together with it.
    Child(&'a str),
    /// The whole list, for a waiter that needs only a permit. Any holder may be the first to leave.
    AllChildren,
}

impl Queue {
    pub(super) fn new(children: Vec<String>) -> Self {
        let mut entries: Vec<_> = children.into_iter().map(Entry::parse).collect();
        entries.sort_unstable_by_key(|entry| entry.sequence);
        let mode = entries.first().map_or(Mode::Exclusive, |first| first.mode);
        let same_mode = entries.iter().take_while(|entry| entry.mode == mode);
        Self {
            holder_count: same_mode.take(mode.capacity().max(1)).count(),
            entries,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The child whose name begins with `name_prefix`, and its position.
    pub(super) fn find(&self, name_prefix: &str) -> Option<(usize, &Entry)> {
        self.entries
            .iter()
            .enumerate()
            .find(|(_, entry)| entry.name.starts_with(name_prefix))
    }

    /// The position of a child whose whole name is known. Unlike `find`, it does not scan the queue.
    pub(super) fn position(&self, child: &Entry) -> Option<usize> {
        let first = (self.entries).partition_point(|entry| entry.sequence < child.sequence);
        let rest = self.entries[first..].iter();
        let mut equals = rest.take_while(|entry| entry.sequence == child.sequence);
        Some(first + equals.position(|entry| entry.name == child.name)?)
    }

    pub(super) fn is_holder(&self, position: usize) -> bool {
        position < self.holder_count
    }

    pub(super) fn holders(&self) -> &[Entry] {
        &self.entries[..self.holder_count]
    }

    pub(super) fn waiters(&self) -> &[Entry] {
        &self.entries[self.holder_count..]
    }

    /// The process of the first holder, if its child's name can be parsed.
    pub(super) fn first_holder(&self) -> Option<Holder> {
        self.entries.first()?.holder()
    }

    /// What the child at `position` must wait for. It must not be a holder.
    pub(super) fn watch_target(&self, position: usize) -> WatchTarget<'_> {
        let mode = self.entries[position].mode;
        let excludes = |entry: &&Entry| entry.mode != mode || mode == Mode::Exclusive;
        let last = self.entries[..position].iter().rfind(excludes);
        last.map_or(WatchTarget::AllChildren, |entry| {
            WatchTarget::Child(&entry.name)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::WatchTarget::{AllChildren, Child};
    use super::*;

    fn queue(names: &str) -> Queue {
        Queue::new(names.split(' ').map(str::to_owned).collect())
    }

    #[test]
    fn each_waiter_watches_the_last_entry_that_excludes_it() {
        let queue = queue("s_5 x_4 s_1 x_3 s_2 s_6");
        let targets: Vec<_> = (2..6)
            .map(|position| queue.watch_target(position))
            .collect();
        let waiting = ["s_2", "x_3", "x_4", "x_4"].map(Child);
        assert_eq!(queue.holders().len(), 2);
        assert_eq!(targets, waiting);
    }

    #[test]
    fn permits_admit_their_number_and_no_other() {
        let queue = queue("p2_1 p2_2 p2_3 p3_4");
        assert_eq!(queue.holders().len(), 2);
        assert_eq!(queue.watch_target(2), AllChildren);
        assert_eq!(queue.watch_target(3), Child("p2_3"));
    }

    #[test]
    fn a_child_that_cannot_be_read_excludes_everyone() {
        let queue = queue("s_1 é");
        assert!(!queue.is_holder(1));
        assert_eq!(queue.watch_target(1), Child("é"));
        assert!(self::queue("x_-2147483648").entries[0].has_overflowed());
    }
}
