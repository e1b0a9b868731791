//! Reads libpq's parameters from the URL, the environment and libpq's files. It makes no connection.
//!
//! - `parameters.rs` lists the parameters, and merges their sources.
//! - `other_drivers.rs` translates the URL options that libpq does not have.
//! - `target.rs` chooses the hosts, the user and the database.
//! - `environment.rs`, `service.rs` and `passfile.rs` each read one source.
//!
//! No error message shows a parameter's value, unless that is a path or the name of a service.

mod environment;
mod other_drivers;
mod parameters;
mod passfile;
mod service;
mod target;

pub(super) use self::environment::Environment;
pub(super) use self::parameters::Parameters;
pub(super) use self::passfile::Passfile;
pub(super) use self::target::{Host, Target};

/// The size limit of the password file and the service file. It allows for about 100,000 entries.
const MAX_FILE_KIB: u64 = 16 * 1024;
