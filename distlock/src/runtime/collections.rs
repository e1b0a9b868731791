//! Gives back the memory of a map after a burst.

use std::collections::HashMap;
use std::hash::Hash;

/// A map with no more room than this is never shrunk.
const SMALL_CAPACITY: usize = 1024;

/// Shrinks `map` if less than an eighth of it is in use. Call it after removing an entry.
pub(crate) fn shrink_if_sparse<K: Eq + Hash, V>(map: &mut HashMap<K, V>) {
    if map.capacity() > SMALL_CAPACITY.max(map.len() * 8) {
        map.shrink_to_fit();
    }
}
