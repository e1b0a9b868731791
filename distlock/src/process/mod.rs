//! What all the tasks of one `Locker` share.

pub(crate) mod attempt;
pub(crate) mod grant;
pub(crate) mod lease_timer;
#[cfg(test)]
mod model_check;
pub(crate) mod queue;
pub(crate) mod release;
pub(crate) mod store;
pub(crate) mod waiter;
