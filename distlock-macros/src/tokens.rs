//! Small tools for raw tokens.

use proc_macro2::{Group, TokenTree};
use quote::ToTokens;

/// `group`, where it stands in the source, around other tokens.
pub(crate) fn refill(group: &Group, tokens: impl ToTokens) -> Group {
    let mut refilled = Group::new(group.delimiter(), tokens.into_token_stream());
    refilled.set_span(group.span());
    refilled
}

pub(crate) fn is(token: &TokenTree, word: &str) -> bool {
    matches!(token, TokenTree::Ident(ident) if ident == word)
}

pub(crate) fn is_punct(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == character)
}
