//! The environment variables and the user's files, from which libpq takes its defaults.

use std::collections::HashMap;
use std::env;
use std::path::PathBuf;

pub(crate) struct Environment {
    /// The variables that begin with `PG` and are not empty.
    variables: HashMap<String, String>,
    /// The home directory, or on Windows `%APPDATA%\postgresql`.
    home: Option<PathBuf>,
}

impl Environment {
    pub(crate) fn of_process() -> Self {
        let variables = env::vars_os().filter_map(|(name, value)| {
            let name = name.into_string().ok()?;
            let is_wanted = name.starts_with("PG") && !value.is_empty();
            is_wanted.then(|| (name, value.to_string_lossy().into_owned()))
        });
        Self {
            variables: variables.collect(),
            home: match cfg!(windows) {
                true => env::var_os("APPDATA").map(|it| PathBuf::from(it).join("postgresql")),
                false => env::home_dir(),
            },
        }
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    /// The path of one of the user's files, if that file exists.
    pub(super) fn user_file(&self, name: &str) -> Option<String> {
        let path = self.home.as_ref()?.join(name);
        path.exists().then(|| path.to_string_lossy().into_owned())
    }

    /// The path of a file in `~/.postgresql`, if that file exists.
    pub(crate) fn tls_file(&self, name: &str) -> Option<String> {
        let directory = if cfg!(windows) { "" } else { ".postgresql/" };
        self.user_file(&format!("{directory}{name}"))
    }
}
