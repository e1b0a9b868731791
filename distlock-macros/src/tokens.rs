//! Helper functions for raw tokens.

use proc_macro2::{Group, TokenTree};
use quote::ToTokens;

/// Returns a group with the delimiters and the span of `group`, and with `tokens` inside it.
pub(crate) fn with_contents(group: &Group, tokens: impl ToTokens) -> Group {
    let mut rebuilt = Group::new(group.delimiter(), tokens.into_token_stream());
    rebuilt.set_span(group.span());
    rebuilt
}

pub(crate) fn is_ident(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(ident) if ident == word)
}

pub(crate) fn is_punct(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == character)
}
