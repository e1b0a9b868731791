//! What `distlock doctor` reports.

/// One fact about a store's setup.
#[derive(Debug)]
pub struct Diagnostic {
    /// The setting or property that was checked.
    pub topic: &'static str,
    /// What the check found.
    pub seen: String,
    /// What to change, if the finding is a risk to locks.
    pub remedy: Option<String>,
}

impl Diagnostic {
    /// A finding that is no risk to locks.
    pub(crate) fn ok(topic: &'static str, seen: impl Into<String>) -> Self {
        Self {
            topic,
            seen: seen.into(),
            remedy: None,
        }
    }

    /// Makes this finding a problem, if there is a `remedy` for it.
    pub(crate) fn with_remedy<'a>(self, remedy: impl Into<Option<&'a str>>) -> Self {
        Self {
            remedy: remedy.into().map(str::to_owned),
            ..self
        }
    }
}
