//! The paths of the server programs. `scripts/test` installs some of them outside the `PATH`.

use std::env::var_os;
use std::path::{Path, PathBuf};

pub(crate) const REDIS_VARIABLE: &str = "DISTLOCK_TEST_REDIS_SERVER";
pub(crate) const KVROCKS_VARIABLE: &str = "DISTLOCK_TEST_KVROCKS_SERVER";
pub(crate) const FAKETIME_REDIS_VARIABLE: &str = "DISTLOCK_TEST_FAKETIME_REDIS_SERVER";
const FAKETIME_VARIABLE: &str = "DISTLOCK_TEST_FAKETIME_LIBRARY";

pub(crate) fn redis() -> PathBuf {
    var_os(REDIS_VARIABLE).map_or("redis-server".into(), PathBuf::from)
}

#[cfg(feature = "stores")]
pub(crate) fn etcd() -> PathBuf {
    var_os("DISTLOCK_TEST_ETCD_SERVER").map_or("etcd".into(), PathBuf::from)
}

pub(crate) fn kvrocks() -> PathBuf {
    installed(KVROCKS_VARIABLE, "kvrocks-2/bin/kvrocks")
}

/// Debian's Redis does not start under libfaketime, and conda-forge's does.
pub(crate) fn redis_for_faketime() -> PathBuf {
    installed(FAKETIME_REDIS_VARIABLE, "redis-server-8/bin/redis-server")
}

/// The loader ignores a library that is missing, so this panics instead.
pub(crate) fn faketime_library() -> PathBuf {
    let arch = std::env::consts::ARCH;
    let debian = format!("/usr/lib/{arch}-linux-gnu/faketime/libfaketimeMT.so.1");
    let library = var_os(FAKETIME_VARIABLE).map_or(debian.into(), PathBuf::from);
    assert!(
        library.exists(),
        "there is no {library:?}. This test needs libfaketime: run `scripts/test`, which installs \
         it, or set {FAKETIME_VARIABLE} to the library's path"
    );
    library
}

pub(crate) fn envoy() -> PathBuf {
    installed("DISTLOCK_TEST_ENVOY", "envoy-1.40.2/envoy/_bin/envoy")
}

/// Debian keeps it in sbin, which is not on every user's `PATH`.
pub(crate) fn twemproxy() -> &'static str {
    let debian = "/usr/sbin/nutcracker";
    if Path::new(debian).exists() {
        debian
    } else {
        "nutcracker"
    }
}

fn installed(variable: &str, path: &str) -> PathBuf {
    let default = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/versions");
    let versions = var_os("DISTLOCK_TEST_VERSIONS_DIR").unwrap_or(default.into());
    var_os(variable).map_or(Path::new(&versions).join(path), PathBuf::from)
}
