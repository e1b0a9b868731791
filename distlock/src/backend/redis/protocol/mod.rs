//! Key names, operations and scripts. Nothing here does I/O.

pub(crate) mod encode;
pub(crate) mod keys;
pub(crate) mod op;
