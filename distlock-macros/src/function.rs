//! Parses the annotated function. Its body is kept as raw tokens, which is faster than parsing it
//! and still works while the user is in the middle of typing it.

use proc_macro2::{Delimiter, Group, Span, TokenStream, TokenTree};
use quote::{TokenStreamExt, quote};
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{
    AssocType, Attribute, Error, Meta, PathSegment, Result, ReturnType, Signature, Token, Type,
    Visibility, parse_quote, parse_quote_spanned,
};

use crate::tokens::{is_punct, with_contents};

/// Attributes that are built into the language. None of them reads the names of parameters.
const BUILT_IN: &[&str] = &[
    "allow",
    "cfg",
    "cold",
    "deny",
    "deprecated",
    "doc",
    "expect",
    "forbid",
    "inline",
    "must_use",
    "warn",
];

#[derive(Clone)]
pub(crate) struct Function {
    attributes: Vec<Attribute>,
    visibility: Visibility,
    pub(crate) signature: Signature,
    inner_attributes: TokenStream,
    /// The body, without its inner attributes.
    pub(crate) block: Group,
}

impl Parse for Function {
    fn parse(input: ParseStream) -> Result<Self> {
        let attributes = input.call(Attribute::parse_outer)?;
        let visibility = input.parse()?;
        let signature: Signature = input.parse().map_err(|error| {
            Error::new(error.span(), "`#[distributed_lock]` goes on a function")
        })?;
        if input.peek(Token![;]) {
            let message = "there is no body to lock; put the attribute on each implementation";
            return Err(Error::new(signature.ident.span(), message));
        }
        let block = braces(input.parse()?)?;
        let (inner_attributes, block) = split_inner_attributes(block);
        Ok(Self {
            attributes,
            visibility,
            signature,
            inner_attributes,
            block,
        })
    }
}

impl Function {
    /// Removes the further `#[distributed_lock(..)]` attributes, and returns their options.
    pub(crate) fn take_stacked_locks(&mut self) -> Vec<(TokenStream, Span)> {
        let mut stacked = Vec::new();
        self.attributes.retain(|attribute| {
            let name = attribute.path().segments.last().map(|last| &last.ident);
            match (name, &attribute.meta) {
                (Some(name), Meta::List(list)) if name == "distributed_lock" => {
                    stacked.push((list.tokens.clone(), name.span()));
                    false
                }
                _ => true,
            }
        });
        stacked
    }

    /// Whether an attribute remains that may be a macro, and so may read the signature after this
    /// one.
    pub(crate) fn has_other_attribute_macro(&self) -> bool {
        let is_built_in = |it: &Attribute| BUILT_IN.iter().any(|name| it.path().is_ident(name));
        !self.attributes.iter().all(is_built_in)
    }

    /// The type that the function returns, or with `of_future` the output of that type. Any part that
    /// cannot be written inside a function's body, or that cannot be found in the signature, is `_`.
    pub(crate) fn output(&self, of_future: bool) -> Type {
        let ReturnType::Type(_, declared) = &self.signature.output else {
            return parse_quote!(());
        };
        let mut output = (**declared).clone();
        if of_future {
            let mut search = FutureOutput(None);
            search.visit_type_mut(&mut output);
            output = search.0.unwrap_or_else(|| parse_quote!(_));
        }
        InferUnnameable.visit_type_mut(&mut output);
        output
    }

    /// Whether the return type is `!`.
    pub(crate) fn never_returns(&self) -> bool {
        matches!(&self.signature.output, ReturnType::Type(_, it) if matches!(**it, Type::Never(_)))
    }

    /// Generates the function with `statements` as its body.
    pub(crate) fn with_body(&self, statements: &TokenStream) -> TokenStream {
        let Self {
            attributes,
            visibility,
            signature,
            inner_attributes,
            block,
        } = self;
        let mut tokens = quote!(#(#attributes)* #visibility #signature);
        tokens.append(with_contents(block, quote!(#inner_attributes #statements)));
        tokens
    }
}

/// Returns the body's group. It looks through the invisible group that `macro_rules!` puts around a
/// `$body:block`.
fn braces(token: TokenTree) -> Result<Group> {
    match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::None => {
            braces(syn::parse2(group.stream())?)
        }
        TokenTree::Group(group) => Ok(group),
        other => Err(Error::new(other.span(), "expected the function's body")),
    }
}

/// Separates the leading `#![..]` attributes from the rest of the block, because they must stay
/// first in the generated body. Each is three tokens: `#`, `!` and the brackets.
fn split_inner_attributes(block: Group) -> (TokenStream, Group) {
    let tokens: Vec<_> = block.stream().into_iter().collect();
    let attributes = tokens
        .chunks_exact(3)
        .take_while(|it| is_punct(&it[0], '#') && is_punct(&it[1], '!'));
    match tokens.split_at(3 * attributes.count()) {
        ([], _) => (TokenStream::new(), block),
        (attributes, rest) => (
            quote!(#(#attributes)*),
            with_contents(&block, quote!(#(#rest)*)),
        ),
    }
}

/// Finds the `T` of `Future<Output = T>`.
struct FutureOutput(Option<Type>);

impl VisitMut for FutureOutput {
    fn visit_path_segment_mut(&mut self, segment: &mut PathSegment) {
        // Search only these types. The arguments of an alias such as `BoxFuture` may contain the
        // `Output` of a different future.
        if ["Pin", "Box", "Future"]
            .iter()
            .any(|name| segment.ident == name)
        {
            visit_mut::visit_path_segment_mut(self, segment);
        }
    }

    fn visit_assoc_type_mut(&mut self, binding: &mut AssocType) {
        if binding.ident == "Output" {
            self.0.get_or_insert_with(|| binding.ty.clone());
        }
    }
}

/// Replaces `impl Trait` and `!` by `_`, because those types may be written only in a signature.
struct InferUnnameable;

impl VisitMut for InferUnnameable {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::ImplTrait(_) | Type::Never(_) => *ty = parse_quote_spanned!(ty.span()=> _),
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }
}
