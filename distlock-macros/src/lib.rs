//! The `#[distributed_lock]` attribute. Use it through the `distlock` crate, which re-exports it
//! and holds the runtime that it calls.

mod async_trait;
mod body;
mod captures;
mod duration;
mod expand;
mod fallback;
mod function;
mod key;
mod mentions;
mod options;
mod pattern;
mod suggest;
mod template;
mod tokens;

use proc_macro::TokenStream;

#[doc = include_str!("attribute.md")]
#[proc_macro_attribute]
pub fn distributed_lock(options: TokenStream, item: TokenStream) -> TokenStream {
    expand::attribute(options.into(), item.into()).into()
}
