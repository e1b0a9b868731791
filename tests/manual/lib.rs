//! Compiles the Rust code in the README and the manual, and runs it, as doctests.
//!
//! A code block that names no language is compiled as Rust, so every other block must name one.
//! The attribute's reference, `distlock-macros/src/attribute.md`, is tested with its own crate.

// Only the doctests need the pages. Their prose is not rustdoc, so the lints should not read it.
#![cfg(doctest)]

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/attribute.md")]
mod attribute {}

#[doc = include_str!("../../docs/backends.md")]
mod backends {}

#[doc = include_str!("../../docs/checker.md")]
mod checker {}

#[doc = include_str!("../../docs/compatibility.md")]
mod compatibility {}

#[doc = include_str!("../../docs/design.md")]
mod design {}

#[doc = include_str!("../../docs/etcd.md")]
mod etcd {}

#[doc = include_str!("../../docs/file.md")]
mod file {}

#[cfg(all(feature = "frameworks", feature = "stores"))]
#[doc = include_str!("../../docs/frameworks.md")]
mod frameworks {}

// The fencing example uses the PostgreSQL driver.
#[cfg(feature = "stores")]
#[doc = include_str!("../../docs/guarantees.md")]
mod guarantees {}

#[doc = include_str!("../../docs/kinds.md")]
mod kinds {}

#[doc = include_str!("../../docs/lease-table.md")]
mod lease_table {}

#[doc = include_str!("../../docs/migrating.md")]
mod migrating {}

#[doc = include_str!("../../docs/mysql.md")]
mod mysql {}

#[doc = include_str!("../../docs/operating.md")]
mod operating {}

#[doc = include_str!("../../docs/performance.md")]
mod performance {}

#[doc = include_str!("../../docs/postgresql.md")]
mod postgresql {}

#[doc = include_str!("../../docs/redis.md")]
mod redis {}

#[doc = include_str!("../../docs/redis-format.md")]
mod redis_format {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}

#[doc = include_str!("../../docs/tls.md")]
mod tls {}

/// Fails if a page of `docs/` is missing from this file, or if a page marks a code block `ignore`.
/// It is a doctest because this target has no unit tests.
///
/// ```
/// use std::fs::{read_dir, read_to_string};
/// use std::path::Path;
///
/// let root = Path::new(env!("CARGO_MANIFEST_DIR"));
/// let this_file = read_to_string(root.join("tests/manual/lib.rs")).unwrap();
///
/// let mut pages = vec!["README.md".to_owned()];
/// for entry in read_dir(root.join("docs")).unwrap() {
///     pages.push(format!("docs/{}", entry.unwrap().file_name().display()));
/// }
/// pages.retain(|page| page.ends_with(".md"));
///
/// for page in pages {
///     let include = format!("#[doc = include_str!(\"../../{page}\")]");
///     let is_included = this_file.lines().any(|line| line == include);
///     assert!(is_included, "add {page} to tests/manual/lib.rs");
///
///     for line in read_to_string(root.join(&page)).unwrap().lines() {
///         let is_ignored = line.trim_start().starts_with("```") && line.contains("ignore");
///         assert!(!is_ignored, "{page} has a code block that is not compiled: {line}");
///     }
/// }
/// ```
mod every_page_is_compiled {}
