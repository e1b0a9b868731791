//! Finds the part of a function that the lock must cover.
//!
//! `#[async_trait]` expands first, and leaves a plain `fn` that returns
//! `Box::pin(async move { .. })`. The lock must go inside that block. Around the whole function it
//! would be held only while the future is created, and not while it runs.
//!
//! Any other plain `fn` is taken to block. Whether it returns a future after all depends on types, so
//! the generated code has the compiler check that.

use proc_macro2::{Group, TokenStream, TokenTree};
use quote::quote;
use syn::{Error, Result};

use crate::function::Function;
use crate::tokens::{is_ident, is_punct, with_contents};

pub(crate) enum Body {
    /// The block of an `async fn`.
    AsyncFn(Group),
    /// The block of a plain `fn` that does its work before it returns.
    Blocking(Group),
    /// The `async move` block that a plain `fn` returns. The function has no other statement.
    Returned {
        /// `Box::pin` and its parentheses, if the block is boxed.
        boxing: Option<(TokenStream, Group)>,
        /// The tokens `async move`, with their original spans.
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
            None => match function.signature.constness {
                Some(keyword) => Err(Error::new(
                    keyword.span,
                    "a lock cannot be acquired at compile time; remove `const`",
                )),
                None => Ok(Self::Blocking(function.block.clone())),
            },
        }
    }

    /// Returns the function's new body, in which `statements` replace the locked code.
    pub(crate) fn replace(&self, statements: TokenStream) -> TokenStream {
        let Self::Returned {
            boxing,
            keywords,
            block,
        } = self
        else {
            return statements;
        };
        let block = with_contents(block, statements);
        let future = quote!(#keywords #block);
        match boxing {
            Some((path, parentheses)) => {
                let call = with_contents(parentheses, future);
                quote!(#path #call)
            }
            None => future,
        }
    }
}

/// If `tokens` end in an `async move { .. }`, boxed or not, returns the tokens before it and the
/// block.
fn returned_block(tokens: &[TokenTree]) -> Option<(&[TokenTree], Body)> {
    let (before, boxing, future) = match tokens {
        [.., name, _, _, pin, TokenTree::Group(call)]
            if is_ident(name, "Box") && is_ident(pin, "pin") =>
        {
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
        [first, second, TokenTree::Group(block)]
            if is_ident(first, "async") && is_ident(second, "move") =>
        {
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

/// Whether `token` can be part of a path such as `::std::boxed::Box::pin`.
fn is_path_part(token: &TokenTree) -> bool {
    is_punct(token, ':')
        || ["std", "alloc", "boxed", "Box", "pin"]
            .iter()
            .any(|it| is_ident(token, it))
}
