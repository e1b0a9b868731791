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
