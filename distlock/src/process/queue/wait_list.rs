//! A doubly linked list in a slab, from which any entry can be removed in constant time.
//!
//! An entry can be unlinked and still be kept. That lets one task take another out of the list and
//! leave it a result, which the other reads when it next runs.

use std::ops::{Index, IndexMut};

use slab::Slab;

pub(super) struct WaitList<T> {
    nodes: Slab<Node<T>>,
    head: Option<usize>,
    tail: Option<usize>,
}

struct Node<T> {
    value: T,
    prev: Option<usize>,
    next: Option<usize>,
    is_linked: bool,
}

impl<T> WaitList<T> {
    pub(super) fn new() -> Self {
        Self {
            nodes: Slab::with_capacity(1),
            head: None,
            tail: None,
        }
    }

    /// The number of entries, linked or not.
    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// The index of the first linked entry.
    pub(super) fn head(&self) -> Option<usize> {
        self.head
    }

    /// The index of the entry that follows the linked entry at `index`.
    pub(super) fn next(&self, index: usize) -> Option<usize> {
        let node = &self.nodes[index];
        node.next.filter(|_| node.is_linked)
    }

    /// Whether `index` names an entry that is still linked.
    pub(super) fn is_linked(&self, index: usize) -> bool {
        self.nodes.get(index).is_some_and(|node| node.is_linked)
    }

    /// Returns the index of the new entry, which stays valid until [`remove`](Self::remove).
    pub(super) fn push_back(&mut self, value: T) -> usize {
        self.insert(value, self.tail, None)
    }

    pub(super) fn push_front(&mut self, value: T) -> usize {
        self.insert(value, None, self.head)
    }

    fn insert(&mut self, value: T, prev: Option<usize>, next: Option<usize>) -> usize {
        let index = self.nodes.insert(Node {
            value,
            prev,
            next,
            is_linked: true,
        });
        self.connect(prev, Some(index));
        self.connect(Some(index), next);
        index
    }

    /// Takes an entry out of the order but keeps it. It does nothing if that was done before.
    pub(super) fn unlink(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if std::mem::take(&mut node.is_linked) {
            let (prev, next) = (node.prev, node.next);
            self.connect(prev, next);
        }
    }

    pub(super) fn remove(&mut self, index: usize) -> T {
        self.unlink(index);
        self.nodes.remove(index).value
    }

    /// Makes `second` follow `first`. `None` stands for an end of the list.
    fn connect(&mut self, first: Option<usize>, second: Option<usize>) {
        match first {
            Some(first) => self.nodes[first].next = second,
            None => self.head = second,
        }
        match second {
            Some(second) => self.nodes[second].prev = first,
            None => self.tail = first,
        }
    }
}

impl<T> Index<usize> for WaitList<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        &self.nodes[index].value
    }
}

impl<T> IndexMut<usize> for WaitList<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.nodes[index].value
    }
}
