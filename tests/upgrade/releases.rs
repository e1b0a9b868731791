//! Builds each earlier release from the git history, with `worker.rs` and `interface.rs` added to it
//! as an example.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The commit of each release. Add a line for a new one, and never remove any.
const COMMITS: &[&str] = &[
    "b470f3ebedd64a1dfb73ef6476f1992c4f1401df", // 0.1.0
];

const HISTORY_HINT: &str = "This test builds earlier releases from the git history. In a shallow \
                            clone, run `git fetch --unshallow`; on GitHub, set `fetch-depth: 0`.";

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
    let name = &commit[..7];
    let this_test = std::env::current_exe().unwrap();
    let profile_dir = this_test.ancestors().nth(2).unwrap();
    let profile = match profile_dir.file_name().unwrap().to_str().unwrap() {
        "debug" => "dev",
        other => other,
    };
    let source = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("release-{name}"));
    if !source.exists() {
        extract(commit, name, &source)?;
    }

    let example = format!("upgrade_worker_{name}");
    let path = source.join(format!("distlock/examples/{example}.rs"));
    let (worker, interface) = (include_str!("worker.rs"), include_str!("interface.rs"));
    let code = format!("{worker}\nmod interface {{\n{interface}}}\n");
    // Writing it each time would make cargo build it each time.
    if !fs::read_to_string(&path).is_ok_and(|written| written == code) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, code).unwrap();
    }
    // With the packages, features and directory of `scripts/test`, its dependencies are reused.
    run(Command::new(env!("CARGO"))
        .args(["build", "--locked", "--workspace", "--all-features"])
        .args(["--example", &example, "--profile", profile, "--target-dir"])
        .arg(profile_dir.parent().unwrap())
        .current_dir(&source))?;
    let worker = profile_dir.join("examples").join(example);
    Ok(Release {
        name,
        source,
        worker,
    })
}

fn extract(commit: &str, name: &str, destination: &Path) -> Result<(), String> {
    fs::create_dir_all(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (archive, tree) = (scratch.path().join("tree.tar"), scratch.path().join("tree"));
    run(Command::new("git")
        .args(["archive", "--prefix=tree/", "--output"])
        .args([archive.as_os_str(), commit.as_ref()])
        .current_dir(env!("CARGO_MANIFEST_DIR")))
    .map_err(|error| format!("{error}\n{HISTORY_HINT}"))?;
    run(Command::new("tar")
        .arg("-xf")
        .arg(archive)
        .current_dir(&scratch))?;
    mark_version(&tree, name);
    // A rename is atomic, so an interrupted run leaves no partial tree.
    let moved = fs::rename(tree, destination);
    assert!(destination.exists(), "{moved:?}");
    Ok(())
}

/// Appends the commit to the release's version, as in `0.1.0+b470f3e`.
///
/// Cargo tells a workspace's packages apart by name, version and relative path. With all three equal,
/// it would take today's build of distlock for the release's, and the test would compare nothing.
fn mark_version(tree: &Path, name: &str) {
    let read = |file| fs::read_to_string(tree.join(file)).unwrap();
    let (manifest, lock) = (read("Cargo.toml"), read("Cargo.lock"));
    let (_, package) = manifest.split_once("[workspace.package]\n").unwrap();
    let line = package.lines().find(|line| line.starts_with("version = "));
    let line = format!("\n{}\n", line.expect("the workspace has a version"));
    let marked = line.replace("\"\n", &format!("+{name}\"\n"));
    fs::write(
        tree.join("Cargo.toml"),
        manifest.replacen(&line, &marked, 1),
    )
    .unwrap();

    let mark = |entry: &str| match entry.contains("\nsource = ") {
        true => entry.to_owned(),
        false => entry.replace(&line, &marked),
    };
    let entries: Vec<String> = lock.split_inclusive("[[package]]").map(mark).collect();
    fs::write(tree.join("Cargo.lock"), entries.concat()).unwrap();
}

/// Returns the standard output of a command that succeeds.
pub fn run(command: &mut Command) -> Result<Vec<u8>, String> {
    match command.output() {
        Ok(output) if output.status.success() => Ok(output.stdout),
        Ok(output) => {
            let stderr = String::from_utf8_lossy(&output.stderr);
            Err(format!("{command:?} failed:\n{stderr}"))
        }
        Err(error) => Err(format!("cannot run {command:?}: {error}")),
    }
}
