//! Resolves a key template's placeholders to the function's arguments and the attribute's own
//! definitions, and generates the code that builds the key.

use proc_macro2::{Ident, Span, TokenStream};
use quote::quote_spanned;
use syn::ext::IdentExt;
use syn::{Error, Index, LitStr, Result};

use crate::suggest;
use crate::template::{Field, Template};

pub(crate) struct Key {
    pub(crate) span: Span,
    /// The template as the user wrote it, which labels the lock's metrics and traces.
    pub(crate) template: String,
    /// The text before the first placeholder.
    head: String,
    parts: Vec<Part>,
}

/// One placeholder, `<variable.field.method()>`, and the text that follows it.
struct Part {
    variable: Ident,
    /// What follows the variable, each with its dot.
    members: TokenStream,
    text_after: String,
}

impl Key {
    /// Parses the template, and fails unless each placeholder starts with one of `variables`. A
    /// later variable hides an earlier one of the same name.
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
            let position = names.iter().rposition(|name| *name == placeholder.root);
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
                .part(&#variable #members, #text_after)
            });
        }
        tokens
    }
}

fn member(field: &Field, span: Span) -> TokenStream {
    let site = Span::mixed_site().located_at(span);
    match field {
        Field::Named(name) => {
            let name = Ident::new_raw(name, span);
            quote_spanned!(site=> .#name)
        }
        Field::Index(index) => {
            let index = (*index).into();
            let index = Index { index, span };
            quote_spanned!(site=> .#index)
        }
        Field::Method(name) => {
            let name = Ident::new_raw(name, span);
            quote_spanned!(site=> .#name())
        }
    }
}

fn unknown_argument(root: &str, names: &[&str]) -> String {
    let fix = match suggest::nearest(root, names) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!(
            "add it to the signature, define it in `with({root} = ..)`, or write `<<{root}>>` for \
             literal brackets"
        ),
    };
    format!("the key uses `{root}`, which is not an argument; {fix}")
}
