//! `#[distributed_lock]` as its users write it, on `memory://`.

// Generated code must add no warning to any of these functions.
#![deny(warnings)]

mod arguments;
mod blocking;
mod computed_keys;
mod detach;
mod errors;
mod handlers;
mod keys;
mod kinds;
mod lints;
mod no_key;
mod observability;
mod options;
mod release;
mod release_on_err;
mod signatures;
mod stacking;
mod support;
mod traits;
