//! Reads a service, which is a named group of parameters in `pg_service.conf`.
//!
//! The file looks like an INI file, but libpq knows no quotes, escapes or comments within a line. A
//! library for that format would change some passwords.

use std::path::Path;

use super::MAX_FILE_KIB;
use super::environment::Environment;
use crate::backend::option_file;
use crate::types::error::{Error, Result};

/// The parameters of the service `name`, in their order. `source` says where that name comes from.
pub(super) fn read(
    name: &str,
    source: &str,
    environment: &Environment,
    is_known: impl Fn(&str) -> bool,
) -> Result<Vec<(String, String)>> {
    let own = environment.variable("PGSERVICEFILE").map(String::from);
    let own = own.or_else(|| environment.user_file(".pg_service.conf"));
    let system = environment.variable("PGSYSCONFDIR");
    let system = system.map(|directory| Path::new(directory).join("pg_service.conf"));
    let paths = [own.map(Into::into), system.filter(|path| path.exists())];
    for path in paths.into_iter().flatten() {
        let problem = |what: &str| Error::config(format!("the service file {path:?} {what}"));
        let bytes = option_file::read_with(&path, MAX_FILE_KIB, problem)?;
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = text.lines().map(str::trim).zip(1..);
        let heading = format!("[{name}]");
        if !lines.any(|(line, _)| line.starts_with(&heading)) {
            continue;
        }
        let group = lines.take_while(|(line, _)| !line.starts_with('['));
        let group = group.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
        let parse = |(line, number): (&str, u64)| match line.split_once('=') {
            Some((key, value)) if key != "service" && is_known(key) => {
                Ok((key.to_owned(), value.to_owned()))
            }
            _ if line.starts_with("ldap") => Err(problem(&format!(
                "asks for an LDAP lookup in line {number}, which distlock lacks; write the \
                 parameters there instead"
            ))),
            _ => Err(problem(&format!(
                "has an error in line {number}; write name=value, with a parameter of libpq other \
                 than service"
            ))),
        };
        return group.map(parse).collect();
    }
    Err(Error::config(format!(
        "the service {name:?} of {source} is not defined; add it to ~/.pg_service.conf, or set \
         PGSERVICEFILE to its file or PGSYSCONFDIR to the directory of pg_service.conf"
    )))
}
