//! Has the code in the README and the manual compiled and run, as doctests.
