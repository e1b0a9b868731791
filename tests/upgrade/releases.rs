//! Builds each earlier release, with `worker.rs` and `interface.rs` added to it as an example.

use std::path::PathBuf;
use std::sync::LazyLock;

use distlock_test_support::release::{COMMITS, LIKE_THE_TESTS, ReleaseTree};

pub struct Release {
    pub name: &'static str,
    /// The root of its workspace.
    pub source: PathBuf,
    /// The program that `worker.rs` compiles to.
    pub worker: PathBuf,
}

/// The first call builds the releases.
pub fn all() -> &'static [Release] {
    static BUILT: LazyLock<Result<Vec<Release>, String>> =
        LazyLock::new(|| COMMITS.iter().map(|commit| build(commit)).collect());
    BUILT.as_ref().unwrap_or_else(|error| panic!("{error}"))
}

fn build(commit: &'static str) -> Result<Release, String> {
    let this_test = std::env::current_exe().unwrap();
    let tree = ReleaseTree::extract(commit, this_test.ancestors().nth(2).unwrap())?;
    let (worker, interface) = (include_str!("worker.rs"), include_str!("interface.rs"));
    let code = format!("{worker}\nmod interface {{\n{interface}}}\n");
    Ok(Release {
        worker: tree.build_example("distlock", "upgrade_worker", &code, LIKE_THE_TESTS)?,
        name: tree.name,
        source: tree.source,
    })
}
