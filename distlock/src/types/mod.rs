//! Plain data that every layer uses.

pub(crate) mod credentials;
pub(crate) mod diagnostic;
pub(crate) mod error;
pub(crate) mod key;
pub(crate) mod options;
pub(crate) mod status;
