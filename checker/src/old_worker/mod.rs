//! Builds today's worker against distlock's first release, so that both versions run the same
//! workload and write the same journal.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};
use distlock_test_support::release::{COMMITS, LIKE_THE_TESTS, ReleaseTree};

/// The name and the file of each module that the worker needs, apart from `newer_api`.
const MODULES: [(&str, &str); 7] = [
    ("clock", "clock.rs"),
    ("fault", "fault.rs"),
    ("history", "history/mod.rs"),
    ("register", "register.rs"),
    ("wait", "wait.rs"),
    ("worker", "worker/mod.rs"),
    ("workload", "workload.rs"),
];

/// Returns the worker's program. It is built beside `checker`, which is the checker's own program.
pub fn build(checker: &Path) -> Result<PathBuf> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let modules =
        MODULES.map(|(name, file)| format!("#[path = {:?}]\nmod {name};\n", source.join(file)));
    let code = format!(
        "#![allow(unused)]\n{}{}",
        modules.concat(),
        include_str!("program.rs")
    );
    // The tests are built for the whole workspace, and a long run is built for this package alone.
    let selection = match cfg!(debug_assertions) {
        true => LIKE_THE_TESTS,
        false => &["--package", "distlock-checker"],
    };
    let profile_dir = checker.parent().context("the checker is in no directory")?;
    ReleaseTree::extract(COMMITS[0], profile_dir)
        .and_then(|tree| tree.build_example("checker", "checker_worker", &code, selection))
        .map_err(Error::msg)
}
