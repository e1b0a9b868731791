//! The stores that the suite runs on. Each test gets one of its own.

use std::path::{Path, PathBuf};

use distlock_test_support::RedisServer;
use tempfile::TempDir;

pub trait Deployment {
    fn url(&self) -> String;

    /// What the store has for individual keys, as seen from outside the library, or `None` if the
    /// store cannot be seen from outside.
    fn stored_keys(&self) -> Option<Vec<String>>;

    /// Whether two `connect`s to the URL reach the same locks.
    fn is_shared(&self) -> bool {
        true
    }
}

pub struct Memory;

impl Deployment for Memory {
    fn url(&self) -> String {
        "memory://".to_owned()
    }

    fn stored_keys(&self) -> Option<Vec<String>> {
        None
    }

    fn is_shared(&self) -> bool {
        false
    }
}

pub struct Directory(TempDir);

impl Directory {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }
}

impl Deployment for Directory {
    fn url(&self) -> String {
        format!("file://{}", self.0.path().display())
    }

    fn stored_keys(&self) -> Option<Vec<String>> {
        let files = files_under(self.0.path());
        Some(files.iter().map(|f| f.display().to_string()).collect())
    }
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries
            .flatten()
            .flat_map(|entry| files_under(&entry.path()))
            .collect(),
        Err(_) => vec![path.to_owned()],
    }
}

impl Deployment for RedisServer {
    fn url(&self) -> String {
        RedisServer::url(self)
    }

    fn stored_keys(&self) -> Option<Vec<String>> {
        Some(self.keys())
    }
}

#[cfg(feature = "stores")]
impl Deployment for distlock_test_support::Space {
    fn url(&self) -> String {
        self.url()
    }

    fn stored_keys(&self) -> Option<Vec<String>> {
        Some(self.locks())
    }
}

#[cfg(feature = "stores")]
impl Deployment for distlock_test_support::LeaseTable {
    fn url(&self) -> String {
        self.url()
    }

    fn stored_keys(&self) -> Option<Vec<String>> {
        Some(self.locks())
    }
}
