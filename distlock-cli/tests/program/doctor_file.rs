//! `distlock doctor` on `file://`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use tempfile::TempDir;

use crate::fixture::*;

fn directory(mode: u32) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    set_mode(dir.path(), mode);
    dir
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Asserts that `doctor` finds problems under exactly these topics, and returns its report. It may
/// also find the round trip slow, because that depends on the machine's load.
#[track_caller]
fn assert_problems(dir: &TempDir, topics: &[&str]) -> String {
    let (code, report, err) = output_of(&format!("file://{}", dir.path().display()), &["doctor"]);
    let problems = report.lines().filter_map(|line| line.strip_prefix("FIX"));
    let mut found: Vec<_> = problems
        .filter_map(|line| line.trim().split("  ").next())
        .collect();
    assert_eq!(code, i32::from(!found.is_empty()), "{report}{err}");
    found.retain(|&topic| topic != "round trip");
    assert_eq!(found, topics, "{report}{err}");
    report
}

#[test]
fn a_private_a_group_and_a_sticky_directory_are_healthy() {
    for (mode, users, force_release) in [
        (0o700, "only the owner and root", "by all users"),
        (0o755, "only the owner and root", "by all users"),
        (0o2770, "the owner, the group and root", "by all users"),
        (0o1777, "every user", "only by the owner of the key's file"),
    ] {
        let dir = directory(mode);
        fs::write(dir.path().join("another-program.lock"), "").unwrap();
        let report = assert_problems(&dir, &[]);
        for text in [
            "file system",
            users,
            &format!("mode {mode:o}"),
            force_release,
        ] {
            assert!(report.contains(text), "{report}");
        }
    }
}

#[test]
fn a_directory_in_which_anyone_can_remove_files_is_a_problem() {
    let report = assert_problems(&directory(0o777), &["users"]);
    assert!(report.contains("granted twice; run `chmod +t"), "{report}");
}

#[test]
fn a_directory_that_its_users_cannot_read_is_a_problem() {
    let report = assert_problems(&directory(0o1733), &["force release"]);
    assert!(report.contains("give read permission"), "{report}");
}

#[test]
fn a_file_that_other_users_cannot_use_is_a_problem_until_the_remedy_is_applied() {
    let lock_file = format!("{}.lock", "0".repeat(64));
    for (name, mode, loss) in [
        ("fence", 0o600, "other users cannot open it"),
        ("fence", 0o644, "can repeat other users' fencing numbers"),
        (&lock_file, 0o644, "cannot use min_hold"),
    ] {
        let dir = directory(0o1777);
        let path = dir.path().join(name);
        fs::write(&path, "").unwrap();
        set_mode(&path, mode);
        let report = assert_problems(&dir, &["files"]);
        assert!(report.contains(loss), "{report}");
        assert!(
            report.contains(&format!("chmod a+rwX {path:?}")),
            "{report}"
        );
        set_mode(&path, 0o666);
        assert_problems(&dir, &[]);
    }
}

#[test]
fn a_link_in_a_shared_directory_is_a_problem() {
    let dir = directory(0o1777);
    for name in ["fence", "readers"] {
        symlink("missing", dir.path().join(name)).unwrap();
    }
    let report = assert_problems(&dir, &["trial lock", "files", "files"]);
    for text in ["fence is not a regular file", "readers is not a directory"] {
        assert!(report.contains(text), "{report}");
    }
}
