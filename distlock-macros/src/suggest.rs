//! Spelling help for error messages.

/// The candidate that is the fewest edits away from `written`.
pub(crate) fn nearest<'a>(written: &str, candidates: &[&'a str]) -> Option<&'a str> {
    let distance = |candidate: &&str| strsim::damerau_levenshtein(written, candidate);
    candidates.iter().copied().min_by_key(distance)
}

/// The nearest candidate, if `written` is close enough to be a misspelling of it.
pub(crate) fn misspelling_of<'a>(written: &str, candidates: &[&'a str]) -> Option<&'a str> {
    nearest(written, candidates).filter(|candidate| {
        strsim::damerau_levenshtein(written, candidate) <= candidate.len().div_ceil(3)
    })
}

/// Formats names as `` `a`, `b` ``.
pub(crate) fn list(names: &[&str]) -> String {
    format!("`{}`", names.join("`, `"))
}
