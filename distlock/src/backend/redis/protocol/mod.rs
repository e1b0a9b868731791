//! Key names, operations and scripts. Nothing here does I/O.
//!
//! A lock handle describes what it wants as an [`Op`] (`op.rs`). When the connection is ready to
//! write, `encode.rs` turns one or more of them into a `SET` or into a call of one of the scripts
//! in `scripts/`. `keys.rs` builds the key names and the owner tokens that those contain.
//!
//! docs/redis-format.md describes the stored format, which other processes rely on.

mod encode;
mod keys;
mod op;

pub(super) use self::encode::{Script, script_call, set_nx};
pub(super) use self::keys::{
    AuxKey, KeySpace, aux_key, is_released, owner_token, parse_holder, parse_serial, slot,
    with_slot_suffix,
};
pub(super) use self::op::{LockOwner, Op, OpKind, QueueEntry, millis};

/// The script for `layout=redisson`, which is sent as a plain `EVAL` and is never batched.
pub(super) const REDISSON_SCRIPT: &str = include_str!("scripts/redisson.lua");
