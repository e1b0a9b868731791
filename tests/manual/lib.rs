//! Has the code in the README and the manual compiled and run, as doctests.

#[doc = include_str!("../../README.md")]
mod readme {}

#[cfg(all(feature = "frameworks", feature = "stores"))]
#[doc = include_str!("../../docs/frameworks.md")]
mod frameworks {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}
