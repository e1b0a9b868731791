//! Recognises the statements that `#[async_trait]` puts at the start of a method's block.
//!
//! That macro declares each owned parameter again, in one of two forms:
//!
//! - A plain name becomes `let name = name;`.
//! - A pattern is replaced by `__argN` in the signature, and moves into the block as
//!   `let PATTERN = { let __argN = __argN; __argN };`.
//!
//! The functions here also search nested blocks, because another attribute may have wrapped these
//! statements in one.

use proc_macro2::{Group, Ident, Span, TokenTree};
use quote::{quote, quote_spanned};
use syn::Pat;
use syn::parse::Parser;

use crate::tokens::{is_ident, is_punct, with_contents};

/// The pattern that the user wrote where the signature now has `parameter`.
pub(crate) fn moved_pattern(block: &Group, parameter: &Ident) -> Option<Pat> {
    let name = parameter.to_string();
    if !name.starts_with("__arg") {
        return None;
    }
    let tokens: Vec<_> = block.stream().into_iter().collect();
    (0..tokens.len()).find_map(|at| match &tokens[..=at] {
        [before @ .., _, _] if ends_declaration(&tokens[..=at], &name) => {
            let pattern = before.rsplit(|token| is_ident(token, "let")).next()?;
            Pat::parse_single.parse2(quote!(#(#pattern)*)).ok()
        }
        [.., TokenTree::Group(group)] => moved_pattern(group, parameter),
        _ => None,
    })
}

/// Returns `block` with `let _ = &variable;` after the declaration of `parameter`, so that
/// `variable` is not reported as unused. Returns `None` if the block has no such declaration.
pub(crate) fn mark_as_used(block: &Group, parameter: &Ident, variable: &Ident) -> Option<Group> {
    let name = parameter.to_string();
    let tokens: Vec<_> = block.stream().into_iter().collect();
    tokens.iter().enumerate().find_map(|(at, token)| {
        let (before, after) = (&tokens[..at], &tokens[at + 1..]);
        let replacement = match token {
            _ if is_punct(token, ';') && ends_declaration(before, &name) => {
                quote_spanned!(Span::mixed_site()=> #token let _ = &#variable;)
            }
            TokenTree::Group(group) if !ends_declaration(&tokens[..=at], &name) => {
                let group = mark_as_used(group, parameter, variable)?;
                quote!(#group)
            }
            _ => return None,
        };
        Some(with_contents(
            block,
            quote!(#(#before)* #replacement #(#after)*),
        ))
    })
}

/// Whether `tokens` end with either form of declaration of `name`, without its semicolon.
fn ends_declaration(tokens: &[TokenTree], name: &str) -> bool {
    match tokens {
        [.., equals, TokenTree::Group(value)] if is_punct(equals, '=') => {
            let value: Vec<_> = value.stream().into_iter().collect();
            matches!(&value[..], [_, first, _, _, _, last] if is_ident(first, name) && is_ident(last, name))
        }
        [.., left, equals, right] => {
            is_ident(left, name) && is_punct(equals, '=') && is_ident(right, name)
        }
        _ => false,
    }
}
