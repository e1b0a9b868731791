//! Where the user and the password for each new connection come from: the URL, the file that
//! `password_file=` names, or the user's provider.
//!
//! A file or a provider can block, so neither is used on the thread that opens the connection.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Semaphore;

use super::option_file;
use super::timeout::with_timeout;
use crate::runtime::{thread, user_task};
use crate::types::credentials::{Credentials, Provider};
use crate::types::error::{Error, ErrorKind, Result};

/// The most reads of the file or calls of the provider that run at once. Each has a thread, and one
/// that blocks keeps its thread after its connection has been given up.
const MAX_RUNNING: usize = 32;

/// The longest tokens that cloud services use as passwords have a few thousand bytes.
const MAX_FILE_KIB: u64 = 64;

pub(super) struct Login {
    /// What the URL says. A file replaces the password, and a provider may replace both.
    from_url: Credentials,
    /// It is `None` if the credentials never change.
    source: Option<Source>,
    /// Whether the store has accepted a login. It only chooses the kind of an error, so it needs no
    /// ordering.
    was_accepted: AtomicBool,
}

struct Source {
    kind: SourceKind,
    timeout: Duration,
    running: Arc<Semaphore>,
}

enum SourceKind {
    File(PathBuf),
    Provider(Provider),
}

impl Login {
    /// `from_url` is the user and the password that the URL gives, and `file` is its `password_file`.
    pub(super) fn new(
        from_url: Credentials,
        file: Option<String>,
        provider: Option<Provider>,
        request_timeout: Duration,
    ) -> Result<Self> {
        if file.is_some() && from_url.password.as_ref().is_some_and(|it| !it.is_empty()) {
            return Err(Error::config(
                "the URL has both a password and password_file; remove one of them",
            ));
        }
        let file = file.map(|path| SourceKind::File(path.into()));
        let source = provider.map(SourceKind::Provider).or(file);
        let mut login = Self::fixed(from_url);
        login.source = source.map(|kind| Source {
            kind,
            // This ends just before the connection's own timeout, whose error would blame the store.
            timeout: request_timeout * 9 / 10,
            running: Arc::new(Semaphore::new(MAX_RUNNING)),
        });
        Ok(login)
    }

    pub(super) fn fixed(credentials: Credentials) -> Self {
        Self {
            from_url: credentials,
            source: None,
            was_accepted: AtomicBool::new(false),
        }
    }

    /// Whether the password comes from a file or a provider.
    pub(super) fn can_change(&self) -> bool {
        self.source.is_some()
    }

    /// The credentials for a connection that is about to be opened.
    pub(super) async fn credentials(&self) -> Result<Credentials> {
        let Some(source) = &self.source else {
            return Ok(self.from_url.clone());
        };
        let asked = with_timeout(source.timeout, source.name(), source.ask()).await;
        let mut credentials = asked.map_err(|error| self.refused(error))?;
        credentials.user = credentials.user.or_else(|| self.from_url.user.clone());
        Ok(credentials)
    }

    /// Records that the store has accepted a login.
    pub(super) fn accepted(&self) {
        self.was_accepted.store(true, Ordering::Relaxed);
    }

    /// The caller's error for a login that failed with `error`.
    ///
    /// A password does not change in the store and in its source at the same moment. So if it can change
    /// and has worked before, the failure counts as an outage. Waiters then go on waiting, and releases
    /// are retried.
    pub(super) fn refused(&self, error: Error) -> Error {
        match self.can_change() && self.was_accepted.load(Ordering::Relaxed) {
            true => error.with_kind(ErrorKind::Unavailable),
            false => error,
        }
    }
}

impl Drop for Login {
    /// A connection's task can be the last owner, and dropping what a provider has captured can block.
    fn drop(&mut self) {
        if let Some(SourceKind::Provider(provider)) = self.source.take().map(|it| it.kind)
            && thread::is_current()
        {
            // If no thread can be started, the provider has to be dropped here.
            let _ = user_task::spawn(async move { drop(provider) });
        }
    }
}

impl Source {
    fn name(&self) -> &'static str {
        match self.kind {
            SourceKind::File(_) => "the file of URL option password_file",
            SourceKind::Provider(_) => "the credentials provider",
        }
    }

    async fn ask(&self) -> Result<Credentials> {
        let permit = self.running.clone().acquire_owned().await;
        let output = match &self.kind {
            SourceKind::File(path) => {
                let path = path.clone();
                let read = async move {
                    let _permit = permit;
                    read_password(&path).map(|password| Credentials::new("", password))
                };
                user_task::run(read).await
            }
            SourceKind::Provider(provider) => {
                let call = provider.call();
                let call = async move {
                    let _permit = permit;
                    let failed = Error::unavailable("the credentials provider failed");
                    call.await.map_err(|cause| failed.with_source(&*cause))
                };
                user_task::run(call).await
            }
        };
        let no_thread = |cause| Error::unavailable("cannot start a thread").with_source(cause);
        let panicked = || Err(Error::unavailable(format!("{} panicked", self.name())));
        output.map_err(no_thread)?.unwrap_or_else(panicked)
    }
}

/// The file's text without one final newline.
fn read_password(path: &Path) -> Result<String> {
    let problem = |what| option_file::problem("password_file", path, what);
    let bytes = option_file::read("password_file", path, MAX_FILE_KIB)?;
    let text = str::from_utf8(&bytes).map_err(|_| problem("is not UTF-8; save it as that"))?;
    let line = text.strip_suffix("\r\n").or(text.strip_suffix('\n'));
    match line.unwrap_or(text) {
        "" => Err(problem("is empty")),
        password => Ok(password.to_owned()),
    }
}
