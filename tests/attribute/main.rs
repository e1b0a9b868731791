//! `#[distributed_lock]` as its users write it, on `memory://`.

// Generated code must add no warning to any of these functions.
#![deny(warnings)]

mod arguments;
mod errors;
mod handlers;
mod keys;
mod kinds;
mod lints;
mod observability;
mod options;
mod release;
mod signatures;
mod stacking;
mod support;
mod traits;
