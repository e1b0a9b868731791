//! Parses the placeholders that `with(..)` and `each(..)` define.

use proc_macro2::{Ident, TokenStream};
use quote::ToTokens;
use syn::parse::{ParseStream, Parser};
use syn::{Error, Expr, Result, Token};

/// `name = value` in `with`, or `name in value` in `each`.
pub(crate) struct Definition {
    pub(crate) name: Ident,
    pub(crate) value: TokenStream,
}

/// Parses what stands between the parentheses of `option`. `usage` is the message for a malformed one.
pub(crate) fn parse_list(
    option: &Ident,
    list: TokenStream,
    usage: &str,
) -> Result<Vec<Definition>> {
    let parse_one = |input: ParseStream| {
        let malformed = |error: Error| match input.is_empty() {
            true => Error::new(option.span(), usage),
            false => Error::new(error.span(), usage),
        };
        let name = input.parse().map_err(malformed)?;
        match option == "each" {
            true => drop(input.parse::<Token![in]>().map_err(malformed)?),
            false => drop(input.parse::<Token![=]>().map_err(malformed)?),
        }
        let value = input.parse::<Expr>().map_err(malformed)?;
        let value = value.into_token_stream();
        Result::Ok(Definition { name, value })
    };
    let parse_all = |input: ParseStream| {
        let mut definitions = vec![parse_one(input)?];
        while !input.is_empty() {
            input.parse::<Token![,]>()?;
            if !input.is_empty() {
                definitions.push(parse_one(input)?);
            }
        }
        Ok(definitions)
    };
    parse_all.parse2(list)
}
