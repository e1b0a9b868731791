//! Resolves a key template's placeholders to the function's arguments, and generates the code that
//! builds the key.

use proc_macro2::{Ident, Span, TokenStream};
use quote::quote_spanned;
use syn::ext::IdentExt;
use syn::{Error, Index, LitStr, Member, Result};

use crate::suggest;
use crate::template::{Field, Template};

pub(crate) struct Key {
    span: Span,
    /// The template as the user wrote it, which labels the lock's metrics and traces.
    pub(crate) template: String,
    /// The text before the first placeholder.
    head: String,
    parts: Vec<Part>,
}

/// One placeholder, `<variable.member.member>`, and the text that follows it.
struct Part {
    variable: Ident,
    members: Vec<Member>,
    text_after: String,
}

impl Key {
    /// Parses the template, and fails unless each placeholder starts with one of `variables`.
    pub(crate) fn resolve(literal: &LitStr, variables: &[Ident]) -> Result<Self> {
        // Stable Rust cannot point at part of a literal, so each message quotes the part it means.
        let span = literal.span();
        let error = |message| Error::new(span, message);
        let names: Vec<_> = variables
            .iter()
            .map(|name| name.unraw().to_string())
            .collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();

        let template = Template::parse(&literal.value()).map_err(error)?;
        template
            .reject_other_placeholder_styles(&names)
            .map_err(error)?;
        let mut parts = Vec::new();
        for (placeholder, text_after) in template.tail {
            let position = names.iter().position(|name| *name == placeholder.root);
            let position =
                position.ok_or_else(|| error(unknown_argument(&placeholder.root, &names)))?;
            // Keep the parameter's own hygiene, so that the name resolves even if a macro wrote the
            // function. Only its location changes, so that errors point at the key.
            let mut variable = variables[position].clone();
            variable.set_span(variable.span().located_at(span));
            let members = placeholder
                .fields
                .iter()
                .map(|it| member(it, span))
                .collect();
            parts.push(Part {
                variable,
                members,
                text_after,
            });
        }
        Ok(Self {
            span,
            template: literal.value(),
            head: template.head,
            parts,
        })
    }

    pub(crate) fn uses(&self, variable: &Ident) -> bool {
        self.parts.iter().any(|part| part.variable == *variable)
    }

    /// Generates an expression that builds the key. It only borrows the arguments.
    pub(crate) fn render(&self, krate: &TokenStream) -> TokenStream {
        let head = &self.head;
        let mut tokens = quote_spanned!(Span::mixed_site()=> #krate::__private::Key::new(#head));
        for Part {
            variable,
            members,
            text_after,
        } in &self.parts
        {
            tokens.extend(quote_spanned! {Span::mixed_site().located_at(self.span)=>
                .part(&#variable #(.#members)*, #text_after)
            });
        }
        tokens
    }
}

fn member(field: &Field, span: Span) -> Member {
    match field {
        Field::Named(name) => Member::Named(Ident::new_raw(name, span)),
        Field::Index(index) => Member::Unnamed(Index {
            index: (*index).into(),
            span,
        }),
    }
}

fn unknown_argument(root: &str, names: &[&str]) -> String {
    let fix = match suggest::nearest(root, names) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("add it to the signature, or write `<<{root}>>` for literal brackets"),
    };
    format!("the key uses `{root}`, which is not an argument; {fix}")
}
