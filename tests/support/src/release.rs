//! Extracts an earlier release from the git history, and builds programs against it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The commit of each release. Add a line for a new one, and never remove any.
pub const COMMITS: &[&str] = &[
    "b470f3ebedd64a1dfb73ef6476f1992c4f1401df", // 0.1.0
];

/// Selects the packages and features of `scripts/test`, so that cargo reuses the dependencies that it built.
pub const LIKE_THE_TESTS: &[&str] = &["--workspace", "--all-features"];

const HISTORY_HINT: &str = "Earlier releases are built from the git history. In a shallow clone, \
                            run `git fetch --unshallow`; on GitHub, set `fetch-depth: 0`.";

/// The source of one release, in cargo's target directory.
pub struct ReleaseTree {
    /// The abbreviated commit.
    pub name: &'static str,
    /// The root of its workspace.
    pub source: PathBuf,
    profile_dir: PathBuf,
}

impl ReleaseTree {
    /// `profile_dir` is where cargo put the calling program, such as `target/debug`. The release's
    /// programs are built there too.
    pub fn extract(commit: &'static str, profile_dir: &Path) -> Result<Self, String> {
        let name = &commit[..7];
        let source = profile_dir
            .with_file_name("tmp")
            .join(format!("release-{name}"));
        if !source.exists() {
            extract(commit, name, &source)?;
        }
        Ok(Self {
            name,
            source,
            profile_dir: profile_dir.to_owned(),
        })
    }

    /// Adds `code` as an example to the package in `folder`, and returns the program that it compiles to.
    /// `selection` has cargo's options for the packages and features.
    pub fn build_example(
        &self,
        folder: &str,
        name: &str,
        code: &str,
        selection: &[&str],
    ) -> Result<PathBuf, String> {
        let example = format!("{name}_{}", self.name);
        let path = self.source.join(format!("{folder}/examples/{example}.rs"));
        // Writing it each time would make cargo build it each time.
        if !fs::read_to_string(&path).is_ok_and(|written| written == code) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, code).unwrap();
        }
        let profile = match self.profile_dir.file_name().unwrap().to_str().unwrap() {
            "debug" => "dev",
            other => other,
        };
        run(Command::new(env!("CARGO"))
            .args(["build", "--locked"])
            .args(selection)
            .args(["--example", &example, "--profile", profile, "--target-dir"])
            .arg(self.profile_dir.parent().unwrap())
            .current_dir(&self.source))?;
        Ok(self.profile_dir.join("examples").join(example))
    }
}

fn extract(commit: &str, name: &str, destination: &Path) -> Result<(), String> {
    let parent = destination.parent().unwrap();
    fs::create_dir_all(parent).unwrap();
    let scratch = tempfile::tempdir_in(parent).unwrap();
    let (archive, tree) = (scratch.path().join("tree.tar"), scratch.path().join("tree"));
    run(Command::new("git")
        .args(["archive", "--prefix=tree/", "--output"])
        .args([archive.as_os_str(), commit.as_ref()])
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")))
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
