//! The statements with which `#[async_trait]` starts a method's block.
//!
//! It declares each owned parameter again, as `let name = name;`. One with a pattern is named
//! `__argN` in the signature, and becomes `let PATTERN = { let __argN = __argN; __argN };`.
//! The searches go into nested blocks, because another attribute may have wrapped these.

use proc_macro2::{Group, Ident, Span, TokenTree};
use quote::{quote, quote_spanned};
use syn::Pat;
use syn::parse::Parser;

use crate::tokens::{is, is_punct, refill};

/// The pattern that the user wrote where the signature now has `parameter`.
pub(crate) fn displaced_pattern(block: &Group, parameter: &Ident) -> Option<Pat> {
    let name = parameter.to_string();
    if !name.starts_with("__arg") {
        return None;
    }
    let tokens: Vec<_> = block.stream().into_iter().collect();
    (0..tokens.len()).find_map(|at| match &tokens[..=at] {
        [before @ .., _, _] if ends_declaration(&tokens[..=at], &name) => {
            let pattern = before.rsplit(|token| is(token, "let")).next()?;
            Pat::parse_single.parse2(quote!(#(#pattern)*)).ok()
        }
        [.., TokenTree::Group(group)] => displaced_pattern(group, parameter),
        _ => None,
    })
}

/// `block`, with a use of `variable` after the declaration that comes from `parameter`, if any.
pub(crate) fn count_as_used(block: &Group, parameter: &Ident, variable: &Ident) -> Option<Group> {
    let name = parameter.to_string();
    let tokens: Vec<_> = block.stream().into_iter().collect();
    tokens.iter().enumerate().find_map(|(at, token)| {
        let (before, after) = (&tokens[..at], &tokens[at + 1..]);
        let replacement = match token {
            _ if is_punct(token, ';') && ends_declaration(before, &name) => {
                quote_spanned!(Span::mixed_site()=> #token let _ = &#variable;)
            }
            TokenTree::Group(group) if !ends_declaration(&tokens[..=at], &name) => {
                let group = count_as_used(group, parameter, variable)?;
                quote!(#group)
            }
            _ => return None,
        };
        Some(refill(block, quote!(#(#before)* #replacement #(#after)*)))
    })
}

/// Whether `tokens` end with either form of declaration, short of its semicolon.
fn ends_declaration(tokens: &[TokenTree], name: &str) -> bool {
    match tokens {
        [.., equals, TokenTree::Group(value)] if is_punct(equals, '=') => {
            let value: Vec<_> = value.stream().into_iter().collect();
            matches!(&value[..], [_, first, _, _, _, last] if is(first, name) && is(last, name))
        }
        [.., left, equals, right] => is(left, name) && is_punct(equals, '=') && is(right, name),
        _ => false,
    }
}
