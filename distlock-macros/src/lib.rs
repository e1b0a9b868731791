//! The `#[distributed_lock]` attribute. Use it through the `distlock` crate, which re-exports it
//! and contains the code that the expansion calls.
//!
//! The expansion has four stages:
//!
//! 1. `function`, `body`, `options`, `definition` and `template` parse the function and the attribute.
//! 2. `validate`, `key` and `detach` check the attribute against the function's signature.
//! 3. `captures` decides how each argument reaches the locked body.
//! 4. `request` and `expand` generate the new function, or `fallback` does if there was an error.

mod async_trait;
mod body;
mod captures;
mod definition;
mod detach;
mod duration;
mod expand;
mod fallback;
mod function;
mod key;
mod mentions;
mod options;
mod pattern;
mod request;
mod suggest;
mod template;
mod tokens;
mod validate;

use proc_macro::TokenStream;

#[doc = include_str!("attribute.md")]
#[proc_macro_attribute]
pub fn distributed_lock(options: TokenStream, item: TokenStream) -> TokenStream {
    expand::attribute(options.into(), item.into()).into()
}
