//! Checks keys against their limits.

use std::sync::Arc;

use smallvec::SmallVec;

use super::error::{Error, Result};

/// The keys of one request. They are sorted and distinct, and there is at least one.
pub(crate) type Keys = SmallVec<[Arc<str>; 1]>;

const MAX_BYTES: usize = 4096;
pub(crate) const MAX_KEYS: usize = 10_000;

pub(crate) fn parse(key: &str) -> Result<Arc<str>> {
    match key.len() {
        0 => Err(Error::invalid(
            "the key is empty; put fixed text before the value, as in \"order:<id>\"",
        )),
        1..=MAX_BYTES => Ok(key.into()),
        bytes => Err(Error::invalid(format!(
            "the key is {bytes} bytes long; the limit is {MAX_BYTES}, \
             so use an id or a hash in place of the long value"
        ))),
    }
}

/// Checks and sorts the keys. Callers that all acquire keys in the same order cannot deadlock.
pub(crate) fn parse_all(keys: impl IntoIterator<Item: AsRef<str>>) -> Result<Keys> {
    let keys = keys.into_iter().take(MAX_KEYS + 1);
    let mut keys = keys
        .map(|key| parse(key.as_ref()))
        .collect::<Result<Keys>>()?;
    if keys.is_empty() {
        return Err(Error::invalid(
            "the list of keys is empty; skip the lock when there is nothing to lock",
        ));
    }
    if keys.len() > MAX_KEYS {
        return Err(Error::invalid(format!(
            "too many keys in one request; the limit is {MAX_KEYS}, so lock them in batches"
        )));
    }
    keys.sort_unstable();
    keys.dedup();
    Ok(keys)
}

pub(crate) fn check_prefix(prefix: &str) -> Result<()> {
    if prefix.len() > MAX_BYTES {
        return Err(Error::config(format!(
            "the prefix is {} bytes long; the limit is {MAX_BYTES}",
            prefix.len()
        )));
    }
    Ok(())
}
