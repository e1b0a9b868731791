//! The children of a lock's node, read as a queue. It does no I/O.
//!
//! A child is named `<mode>_<handle>_<pid>_<host>_<sequence>`, where the mode is `x`, `s` or `p<N>`.

use crate::types::options::Mode;
use crate::types::status::Holder;

pub(super) struct Entry {
    pub(super) name: String,
    mode: Mode,
    sequence: i32,
}

/// The name of a ticket's child, up to the sequence number that the server adds.
pub(super) fn stem(mode: Mode, handle: &str) -> String {
    let mode = match mode {
        Mode::Exclusive => "x".to_owned(),
        Mode::Shared => "s".to_owned(),
        Mode::Permits(permits) => format!("p{permits}"),
    };
    let Holder { host, pid } = Holder::this_process();
    let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    format!("{mode}_{handle}_{pid}_{host}_")
}

impl Entry {
    /// A child that cannot be read is someone else's exclusive lock, ahead of all.
    fn of(name: String) -> Self {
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

    /// The server's counter is 32 bits wide, and past its end gives no order.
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

pub(super) struct Queue(pub(super) Vec<Entry>);

/// What a waiter watches.
#[derive(Debug, PartialEq)]
pub(super) enum Obstacle<'a> {
    Child(&'a str),
    /// Any of several holders may leave first.
    Children,
}

impl Queue {
    pub(super) fn of(children: Vec<String>) -> Self {
        let mut entries: Vec<_> = children.into_iter().map(Entry::of).collect();
        entries.sort_unstable_by_key(|entry| entry.sequence);
        Self(entries)
    }

    pub(super) fn place_of(&self, stem: &str) -> Option<usize> {
        self.0.iter().position(|entry| entry.name.starts_with(stem))
    }

    /// The first entries of one mode, as many as that mode admits.
    pub(super) fn holders(&self) -> &[Entry] {
        let mode = self.0.first().map_or(Mode::Exclusive, |first| first.mode);
        let alike = self.0.iter().take_while(|entry| entry.mode == mode);
        &self.0[..alike.take(mode.capacity().max(1)).count()]
    }

    /// `None` for a holder.
    pub(super) fn obstacle(&self, place: usize) -> Option<Obstacle<'_>> {
        if place < self.holders().len() {
            return None;
        }
        let mode = self.0[place].mode;
        let excludes = |entry: &&Entry| entry.mode != mode || mode == Mode::Exclusive;
        let last = self.0[..place].iter().rfind(excludes);
        Some(last.map_or(Obstacle::Children, |entry| Obstacle::Child(&entry.name)))
    }
}

#[cfg(test)]
mod tests {
    use super::Obstacle::{Child, Children};
    use super::*;

    fn queue(names: &str) -> Queue {
        Queue::of(names.split(' ').map(str::to_owned).collect())
    }

    #[test]
    fn each_waiter_watches_the_last_entry_that_excludes_it() {
        let queue = queue("s_5 x_4 s_1 x_3 s_2 s_6");
        let obstacles: Vec<_> = (0..6).map(|place| queue.obstacle(place)).collect();
        let waiting = ["s_2", "x_3", "x_4", "x_4"].map(|name| Some(Child(name)));
        assert_eq!(obstacles[..2], [None, None]);
        assert_eq!(obstacles[2..], waiting);
    }

    #[test]
    fn permits_admit_their_number_and_no_other() {
        let queue = queue("p2_1 p2_2 p2_3 p3_4");
        assert_eq!(queue.holders().len(), 2);
        assert_eq!(queue.obstacle(2), Some(Children));
        assert_eq!(queue.obstacle(3), Some(Child("p2_3")));
    }

    #[test]
    fn a_child_that_cannot_be_read_excludes_everyone() {
        let queue = queue("s_1 é");
        assert_eq!(queue.obstacle(1), Some(Child("é")));
        assert!(self::queue("x_-2147483648").0[0].has_overflowed());
    }
}
