//! The output after a mistake in the attribute.
//!
//! The function is emitted together with the error. Otherwise each of its callers would get an
//! error too, and editors could not complete code in its body.

use proc_macro2::TokenStream;
use quote::quote;
use syn::Error;

use crate::function::Function;
use crate::options::Options;

/// Generates the error and the function without its locks. Each `lease` variable is still declared,
/// because the body may use it.
pub(crate) fn without_locks<'a>(
    error: Error,
    function: &Function,
    locks: impl Iterator<Item = &'a Options>,
) -> TokenStream {
    let mut statements = TokenStream::new();
    for options in locks {
        if let Some(name) = &options.lease {
            let krate = options.krate();
            statements.extend(quote!(let #name: #krate::Lease = #krate::__private::stand_in();));
        }
    }
    statements.extend(function.block.stream());
    let (error, function) = (error.into_compile_error(), function.with_body(&statements));
    quote!(#error #[allow(unused_variables)] #function)
}
