//! The one error type of the library.

use std::sync::Arc;

use super::status::Holder;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a lock could not be acquired or kept.
///
/// The message names the cause and may name the key and the server, but never a password. It
/// includes the messages of any underlying errors, so [`source`](std::error::Error::source) is `None`.
///
/// ```
/// # use std::time::Duration;
/// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
/// # let locker = distlock::Locker::connect("memory://").await?;
/// let _held = locker.lock("coupon:7").await?;
/// let error = locker.lock("coupon:7").wait(Duration::ZERO).await.unwrap_err();
/// assert!(error.to_string().starts_with(r#"lock "coupon:7": busy"#));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Detail>);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{}{message}", message_start(.key.as_deref()))]
struct Detail {
    kind: ErrorKind,
    key: Option<Arc<str>>,
    message: String,
}

fn message_start(key: Option<&str>) -> String {
    key.map(|key| format!("lock {key:?}: ")).unwrap_or_default()
}

/// What kind of failure an [`Error`] is.
///
/// ```
/// use distlock::{Error, ErrorKind};
///
/// fn worth_retrying(error: &Error) -> bool {
///     matches!(error.kind(), ErrorKind::Busy | ErrorKind::Unavailable)
/// }
/// # #[tokio::main] async fn main() {
/// assert!(!worth_retrying(&distlock::Locker::connect("nonsense").await.unwrap_err()));
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Someone else held the lock for the whole wait.
    Busy,
    /// The lease ended before its holder was done.
    Lost,
    /// The store could not be reached or could not serve, or the `Locker` was shut down or drained.
    Unavailable,
    /// The URL, the credentials or the permissions are wrong, there is no global `Locker`, or a SQL
    /// server has as many session locks as it may.
    Config,
    /// The key, a duration or a combination of options is not allowed.
    Invalid,
    /// This backend cannot honour an option.
    Unsupported,
}

impl ErrorKind {
    /// The name of the kind in spans and metrics.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Busy => "busy",
            Self::Lost => "lost",
            Self::Unavailable => "unavailable",
            Self::Config => "config",
            Self::Invalid => "invalid",
            Self::Unsupported => "unsupported",
        }
    }
}

/// Makes an error of this kind, for a test of the code that handles it.
///
/// ```
/// use distlock::{Error, ErrorKind};
///
/// assert_eq!(Error::from(ErrorKind::Busy).kind(), ErrorKind::Busy);
/// ```
impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        let message = match kind {
            ErrorKind::Busy => return Self::busy(None),
            ErrorKind::Lost => "the lease was lost",
            ErrorKind::Unavailable => "the store is unavailable",
            ErrorKind::Config => "the configuration is wrong",
            ErrorKind::Invalid => "the request is invalid",
            ErrorKind::Unsupported => "the store does not support the request",
        };
        Self::new(kind, message)
    }
}

impl Error {
    /// What kind of failure this is.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let error = locker.lock("").await.unwrap_err();
    /// assert_eq!(error.kind(), distlock::ErrorKind::Invalid);
    /// # Ok(()) }
    /// ```
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The key that failed, without the prefix, if the error concerns one.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # #[tokio::main] async fn main() -> Result<(), distlock::Error> {
    /// # let locker = distlock::Locker::connect("memory://").await?;
    /// let error = locker.lock("job").ttl(Duration::ZERO).await.unwrap_err();
    /// assert_eq!(error.key(), Some("job"));
    /// # Ok(()) }
    /// ```
    pub fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Detail {
            kind,
            key: None,
            message: message.into(),
        }))
    }

    pub(crate) fn busy(holder: Option<&Holder>) -> Self {
        let message = match holder {
            Some(holder) => format!("busy, held by {holder}"),
            None => "busy, held by someone else".to_owned(),
        };
        Self::new(ErrorKind::Busy, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(crate) fn timed_out(server: &str, timeout: std::time::Duration) -> Self {
        Self::unavailable(format!("{server} did not answer within {timeout:?}"))
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn unsupported(option: &str, backend: &str) -> Self {
        let message = format!("{option} is not supported on {backend}");
        Self::new(ErrorKind::Unsupported, message)
    }

    /// Adds a cause, and the causes of that, to the message, since most logs print only the message.
    /// They are not kept as a `source` too, or a report such as `anyhow`'s would print them twice.
    pub(crate) fn with_source(mut self, cause: impl std::error::Error) -> Self {
        self.0.message = format!("{}: {cause}", self.0.message);
        for deeper in std::iter::successors(cause.source(), |&it| it.source()) {
            // Many errors repeat the message of their source in their own.
            let text = deeper.to_string();
            if !self.0.message.contains(&text) {
                self.0.message = format!("{}: {text}", self.0.message);
            }
        }
        self
    }

    /// Adds an explanation or a remedy to the end of the message.
    pub(crate) fn with_note(mut self, note: &str) -> Self {
        self.0.message = format!("{}; {note}", self.0.message);
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    pub(crate) fn for_key(mut self, key: &Arc<str>) -> Self {
        self.0.key = Some(key.clone());
        self
    }

    /// Whether the same request may succeed a moment later.
    pub(crate) fn is_transient(&self) -> bool {
        self.kind() == ErrorKind::Unavailable
    }
}
