//! Looks up a password in `~/.pgpass`, whose lines are `host:port:database:user:password`.

use std::fs;

use super::MAX_FILE_KIB;
use super::environment::Environment;
use super::parameters::Parameters;
use super::target::Host;
use crate::backend::option_file;
use crate::types::error::{Error, Result};

/// In the file, `localhost` also stands for libpq's default directory of sockets, which is one of these.
const DEFAULT_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

/// The text of a password file.
#[derive(Clone)]
pub(crate) struct Passfile(String);

impl Passfile {
    /// The file that the parameters name, or else the default one if it exists.
    pub(crate) fn path(parameters: &Parameters, environment: &Environment) -> Option<String> {
        let default = if cfg!(windows) {
            "pgpass.conf"
        } else {
            ".pgpass"
        };
        let named = parameters.get("passfile").map(String::from);
        named.or_else(|| environment.user_file(default))
    }

    /// It blocks. Like libpq, it refuses a file to which other users have access.
    pub(crate) fn read(path: &str) -> Result<Self> {
        let problem = |what: &str| Error::config(format!("the password file {path:?} {what}"));
        let unreadable = |cause| problem("cannot be read").with_source(cause);
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(problem("is not a plain file"));
        }
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::mode(&metadata) & 0o077 != 0 {
            return Err(problem(
                "is not used, because others have access; run `chmod 600` on it",
            ));
        }
        let bytes = option_file::read_with(path, MAX_FILE_KIB, problem)?;
        Ok(Self(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// The password in the first line that matches.
    pub(crate) fn find(&self, host: &Host, database: &str, user: &str) -> Option<String> {
        let (name, port) = (host.name.as_str(), host.port.to_string());
        let alias = DEFAULT_DIRECTORIES.contains(&name).then_some("localhost");
        let names = [name, alias.unwrap_or(name)];
        let wanted: [&[&str]; 4] = [&names, &[&port], &[database], &[user]];
        let mut lines = self.0.lines().filter(|line| !line.starts_with('#'));
        lines.find_map(|mut line| {
            for wanted in wanted {
                let (field, rest) = split_field(line);
                if !wanted.contains(&field.as_str()) && !line.starts_with("*:") {
                    return None;
                }
                line = rest?;
            }
            Some(split_field(line).0)
        })
    }
}

/// Returns the first field without its backslash escapes, and the text after its colon if it has one.
fn split_field(line: &str) -> (String, Option<&str>) {
    let (mut field, mut characters) = (String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => return (field, Some(characters.as_str())),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    (field, None)
}
