//! Listing locks and checking a server's settings.

pub(crate) mod doctor;
pub(crate) mod list;
