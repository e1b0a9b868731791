//! Builds the comparisons and the operations of a transaction.

use prost::bytes::Bytes;

use super::proto::{
    Compare, DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TARGET_CREATE, TARGET_LEASE,
    TARGET_MOD,
};

/// The range of one key.
pub(super) fn only(key: &Bytes) -> RangeRequest {
    RangeRequest {
        key: key.clone(),
        ..Default::default()
    }
}

/// The range of the keys that begin with `start`, which must be UTF-8.
pub(super) fn beginning_with(start: &Bytes) -> RangeRequest {
    let (key, range_end) = match start.split_last() {
        // UTF-8 has no byte 0xff, so there is always a next one.
        Some((last, rest)) => (start.clone(), [rest, &[last.saturating_add(1)]].concat()),
        // A zero byte is the lowest key, and as the end of a range it means that there is no end.
        None => (Bytes::from_static(&[0]), vec![0]),
    };
    RangeRequest {
        key,
        range_end: range_end.into(),
        ..Default::default()
    }
}

/// Holds if the key was created at `revision`. A key that does not exist has the revision 0.
pub(super) fn created_at(key: &Bytes, revision: i64) -> Compare {
    Compare {
        target: TARGET_CREATE,
        key: key.clone(),
        create_revision: Some(revision),
        ..Default::default()
    }
}

/// Holds if the key was last written at `revision`. A key that does not exist has the revision 0.
pub(super) fn modified_at(key: &Bytes, revision: i64) -> Compare {
    Compare {
        target: TARGET_MOD,
        key: key.clone(),
        mod_revision: Some(revision),
        ..Default::default()
    }
}

pub(super) fn has_lease(key: &Bytes, lease: i64) -> Compare {
    Compare {
        target: TARGET_LEASE,
        key: key.clone(),
        lease: Some(lease),
        ..Default::default()
    }
}

pub(super) fn is_empty(range: &RangeRequest) -> Compare {
    Compare {
        range_end: range.range_end.clone(),
        ..created_at(&range.key, 0)
    }
}

pub(super) fn get(range: RangeRequest) -> RequestOp {
    RequestOp {
        range: Some(range),
        ..Default::default()
    }
}

/// Writes a key. If the value or the lease is `None`, the key must exist, and keeps the one it has.
pub(super) fn put(key: &Bytes, value: Option<Bytes>, lease: Option<i64>) -> RequestOp {
    let put = PutRequest {
        key: key.clone(),
        ignore_value: value.is_none(),
        value: value.unwrap_or_default(),
        ignore_lease: lease.is_none(),
        lease: lease.unwrap_or_default(),
    };
    RequestOp {
        put: Some(put),
        ..Default::default()
    }
}

pub(super) fn delete(key: &Bytes) -> RequestOp {
    RequestOp {
        delete_range: Some(DeleteRangeRequest { key: key.clone() }),
        ..Default::default()
    }
}
