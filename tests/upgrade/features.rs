//! The cargo features of each release still exist, and still turn on the features that they did.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::releases;

/// Each feature of the `distlock` package in this workspace, with the entries that it lists.
fn features_of(workspace: &Path) -> BTreeMap<String, Vec<String>> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--format-version", "1"]);
    let json = distlock_test_support::release::run(cargo.current_dir(workspace)).unwrap();
    let metadata: Value = serde_json::from_slice(&json).unwrap();
    let mut packages = metadata["packages"].as_array().unwrap().iter();
    let distlock = packages.find(|package| package["name"] == "distlock");
    serde_json::from_value(distlock.unwrap()["features"].clone()).unwrap()
}

#[test]
fn no_released_feature_is_removed() {
    let today = features_of(Path::new(env!("CARGO_MANIFEST_DIR")));
    for release in releases::all() {
        let released = features_of(&release.source);
        assert!(released.contains_key("default"), "{released:?}");
        for (feature, entries) in &released {
            let Some(entries_today) = today.get(feature) else {
                panic!("the feature {feature} of {} is gone", release.name);
            };
            // The other entries name dependencies, which may change.
            for implied in entries.iter().filter(|&name| released.contains_key(name)) {
                let is_kept = entries_today.contains(implied);
                assert!(is_kept, "{feature} no longer turns on {implied}");
            }
        }
    }
}
