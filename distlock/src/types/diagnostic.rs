//! What `distlock doctor` reports.

/// One fact about a store's setup.
#[derive(Debug)]
pub struct Diagnostic {
    /// What was looked at.
    pub topic: &'static str,
    /// What was seen.
    pub seen: String,
    /// What to do, if it is a risk to locks.
    pub remedy: Option<String>,
}
