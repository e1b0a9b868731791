//! Where a function's asynchronous code is.
//!
//! `#[async_trait]` expands first, and leaves a plain `fn` that returns
//! `Box::pin(async move { .. })`. The lock belongs inside that block: around the function it would
//! cover only the making of the future.

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::quote;
use syn::{Error, Result};

use crate::function::Function;
use crate::tokens::{is, is_punct, refill};

pub(crate) enum Body {
    /// The block of an `async fn`.
    AsyncFn(Group),
    /// The `async move` block that is all of a plain `fn`.
    Returned {
        /// `Box::pin` and its parentheses, if the block is boxed.
        boxing: Option<(TokenStream, Group)>,
        /// `async move`.
        keywords: TokenStream,
        block: Group,
    },
}

impl Body {
    pub(crate) fn find(function: &Function) -> Result<Self> {
        if function.signature.asyncness.is_some() {
            return Ok(Self::AsyncFn(function.block.clone()));
        }
        let tokens: Vec<_> = function.block.stream().into_iter().collect();
        match returned_block(&tokens) {
            Some(([], body)) => Ok(body),
            Some((before, _)) => Err(Error::new_spanned(
                quote!(#(#before)*),
                "this would run before the lock is taken; move it into the `async move` block",
            )),
            None => Err(Error::new_spanned(
                function.signature.fn_token,
                "`#[distributed_lock]` needs an async function; write `async fn`",
            )),
        }
    }

    /// The function's statements, given those that replace its asynchronous code.
    pub(crate) fn replace(&self, statements: TokenStream) -> TokenStream {
        let Self::Returned {
            boxing,
            keywords,
            block,
        } = self
        else {
            return statements;
        };
        let block = refill(block, statements);
        let future = quote!(#keywords #block);
        match boxing {
            Some((path, parentheses)) => {
                let call = refill(parentheses, future);
                quote!(#path #call)
            }
            None => future,
        }
    }
}

/// Splits a final `async move { .. }`, boxed or not, from the tokens before it.
fn returned_block(tokens: &[TokenTree]) -> Option<(&[TokenTree], Body)> {
    let (before, boxing, future) = match tokens {
        [.., name, _, _, pin, TokenTree::Group(call)] if is(name, "Box") && is(pin, "pin") => {
            let callee = &tokens[..tokens.len() - 1];
            let start = callee.iter().rposition(|token| !is_path_part(token));
            let (before, path) = callee.split_at(start.map_or(0, |at| at + 1));
            let mut future: Vec<_> = call.stream().into_iter().collect();
            future.pop_if(|last| is_punct(last, ','));
            (before, Some((quote!(#(#path)*), call.clone())), future)
        }
        _ => {
            let (before, future) = tokens.split_last_chunk::<3>()?;
            (before, None, future.to_vec())
        }
    };
    match &future[..] {
        [first, second, TokenTree::Group(block)] if is(first, "async") && is(second, "move") => {
            let (keywords, block) = (quote!(#first #second), block.clone());
            Some((
                before,
                Body::Returned {
                    boxing,
                    keywords,
                    block,
                },
            ))
        }
        _ => None,
    }
}

fn is_path_part(token: &TokenTree) -> bool {
    is_punct(token, ':')
        || ["std", "alloc", "boxed", "Box", "pin"]
            .iter()
            .any(|it| is(token, it))
}
