//! What is emitted beside an error, so that it is the only error and editors keep working.

use proc_macro2::TokenStream;
use quote::quote;
use syn::Error;

use crate::function::Function;
use crate::options::Options;

/// The error, and the function without its locks.
pub(crate) fn unlocked<'a>(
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
