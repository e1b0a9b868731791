//! The attribute's compile errors. `TRYBUILD=overwrite` rewrites the expected output.

#[test]
fn each_mistake_gets_one_error_that_names_the_fix() {
    trybuild::TestCases::new().compile_fail("tests/ui/*.rs");
}
