//! How the arguments reach the locked body.
//!
//! The body runs in an `async` block, and a block captures only what it uses and drops that in
//! its own order. So the block starts by declaring the parameters again, as an `async fn` does
//! behind the scenes: they then drop in the usual order, and before the lock is released.
//!
//! What `or_else` uses has to outlive the body, and is lent to it instead.

use proc_macro2::{Group, Ident, Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Attribute, FnArg, Meta, Pat, PatType, ReceiverKind, Type, parse_quote_spanned};

use crate::body::Body;
use crate::function::Function;
use crate::{async_trait, pattern};

const SCALARS: &[&str] = &[
    "bool", "char", "i8", "i16", "i32", "i64", "i128", "isize", "u8", "u16", "u32", "u64", "u128",
    "usize",
];

/// What the options need a variable for. Each use includes the ones before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Use {
    None,
    /// A placeholder, for which a reference will do.
    Key,
    /// An expression that runs before the body.
    Request,
    /// `or_else`, which runs after the body.
    Recovery,
}

/// A parameter whose pattern is not in the signature.
pub(crate) struct Displaced {
    stand_in: Ident,
    pattern: Pat,
}

#[derive(Default)]
pub(crate) struct Arguments {
    /// Whether the body borrows some arguments, and so cannot be a `move` block.
    pub(crate) lends: bool,
    displaced: Vec<Displaced>,
    /// Statements that start the body.
    pub(crate) declarations: TokenStream,
    /// `self`, if the body must own it. It cannot be declared again.
    pub(crate) owned_receiver: Option<Ident>,
}

/// The patterns that `#[async_trait]` has moved into the body.
pub(crate) fn displaced(function: &Function, body: &Body) -> Vec<Displaced> {
    let Body::Returned { block, .. } = body else {
        return Vec::new();
    };
    variables(function, &[])
        .into_iter()
        .filter_map(|stand_in| {
            let pattern = async_trait::displaced_pattern(block, &stand_in)?;
            Some(Displaced { stand_in, pattern })
        })
        .collect()
}

/// Every variable that the signature binds, as the user wrote it.
pub(crate) fn variables(function: &Function, displaced: &[Displaced]) -> Vec<Ident> {
    let of_input = |input: &FnArg| match input {
        FnArg::Receiver(receiver) => vec![receiver.self_token.into()],
        FnArg::Typed(parameter) => pattern::names(&parameter.pat),
    };
    let as_written = |name: Ident| match displaced.iter().find(|it| it.stand_in == name) {
        Some(displaced) => pattern::names(&displaced.pattern),
        None => vec![name],
    };
    function
        .signature
        .inputs
        .iter()
        .flat_map(of_input)
        .flat_map(as_written)
        .collect()
}

impl Arguments {
    /// For a returned block, which already captures the arguments as its author meant it to.
    /// Also gives the block, in which an argument that only the options use is no longer unused.
    pub(crate) fn of_returned_block(
        mut block: Group,
        variables: &[Ident],
        displaced: Vec<Displaced>,
        usage: &dyn Fn(&Ident) -> Use,
    ) -> (Self, Group) {
        for variable in variables
            .iter()
            .filter(|it| usage(it) > Use::None && *it != "self")
        {
            let origin = displaced
                .iter()
                .find(|it| pattern::names(&it.pattern).contains(variable));
            let parameter = origin.map_or(variable, |it| &it.stand_in);
            block = async_trait::count_as_used(&block, parameter, variable).unwrap_or(block);
        }
        (
            Self {
                displaced,
                ..Self::default()
            },
            block,
        )
    }

    /// Statements that borrow the `wanted` variables of patterns that are not in the signature.
    pub(crate) fn views(&self, wanted: &dyn Fn(&Ident) -> bool) -> TokenStream {
        self.displaced
            .iter()
            .filter_map(|it| it.view(wanted))
            .collect()
    }

    /// For an `async fn`, whose signature this adjusts to match.
    pub(crate) fn of_async_fn(function: &mut Function, usage: &dyn Fn(&Ident) -> Use) -> Self {
        let keep_patterns = function.awaits_another_macro();
        let inputs = &mut function.signature.inputs;
        let mut arguments = Self {
            lends: inputs.iter().any(|input| must_lend(input, usage)),
            ..Self::default()
        };
        for (position, input) in inputs.iter_mut().enumerate() {
            if !arguments.lends && is_trivially_copied(input) {
                continue;
            }
            match input {
                FnArg::Receiver(receiver) => {
                    let name = receiver.self_token.into();
                    arguments.owned_receiver = (usage(&name) < Use::Recovery).then_some(name);
                }
                FnArg::Typed(parameter) => {
                    let names = pattern::names(&parameter.pat);
                    let needs_names = is_plain_name(&parameter.pat)
                        || names
                            .iter()
                            .any(|name| keep_patterns || usage(name) >= Use::Request);
                    if needs_names {
                        arguments.move_variables(parameter, usage);
                    } else {
                        arguments.move_whole(parameter, position, usage);
                    }
                }
            }
        }
        arguments
    }

    /// Leaves the pattern in the signature, and moves the variables that it binds.
    fn move_variables(&mut self, parameter: &mut PatType, usage: &dyn Fn(&Ident) -> Use) {
        let attributes = declaration_attributes(parameter);
        let has_alternatives = pattern::has_alternatives(&parameter.pat);
        let mut moved = Vec::new();
        pattern::each_binding(&mut parameter.pat, |binding| {
            let name = &binding.ident;
            if usage(name) == Use::Recovery {
                return;
            }
            let mutability = binding.mutability.take_if(|_| binding.by_ref.is_none());
            if has_alternatives && moved.contains(name) {
                return;
            }
            moved.push(name.clone());
            let underscore = name.to_string().starts_with('_');
            let underscore = underscore.then(|| {
                quote!(
                    clippy::used_underscore_binding,
                    clippy::no_effect_underscore_binding
                )
            });
            self.declarations
                .extend(quote_spanned! {Span::mixed_site()=>
                    #(#attributes)*
                    #[allow(clippy::shadow_same, #underscore)]
                    let #mutability #name = #name;
                });
            self.count_as_used(name, usage);
        });
    }

    /// Moves the pattern into the body, so that the parts that it does not bind go there too.
    fn move_whole(
        &mut self,
        parameter: &mut PatType,
        position: usize,
        usage: &dyn Fn(&Ident) -> Use,
    ) {
        let attributes = declaration_attributes(parameter);
        let stand_in = format_ident!("__arg{position}", span = Span::mixed_site());
        // In parentheses, `#[tracing::instrument]` does not take it for a field to record.
        let hidden = parse_quote_spanned!(Span::mixed_site()=> (#stand_in));
        let pattern = std::mem::replace(&mut *parameter.pat, hidden);
        self.declarations
            .extend(quote_spanned! {Span::mixed_site()=>
                    #(#attributes)* #[allow(unused_mut)] let mut #stand_in = #stand_in;
            });
        if matches!(pattern, Pat::Wild(_)) {
            return;
        }
        self.declarations
            .extend(quote_spanned! {Span::mixed_site()=>
                #(#attributes)* let #pattern = #stand_in;
            });
        for name in pattern::names(&pattern) {
            self.count_as_used(&name, usage);
        }
        self.displaced.push(Displaced { stand_in, pattern });
    }

    /// An argument that only the options use is not an unused variable.
    fn count_as_used(&mut self, name: &Ident, usage: &dyn Fn(&Ident) -> Use) {
        if usage(name) > Use::None {
            self.declarations
                .extend(quote_spanned!(Span::mixed_site()=> let _ = &#name;));
        }
    }
}

impl Displaced {
    fn view(&self, is_wanted: &dyn Fn(&Ident) -> bool) -> Option<TokenStream> {
        let mut wanted = pattern::names(&self.pattern);
        wanted.retain(is_wanted);
        (!wanted.is_empty()).then(|| {
            let (pattern, stand_in) = (pattern::borrowing(&self.pattern, &wanted), &self.stand_in);
            quote_spanned!(Span::mixed_site()=> let #pattern = &#stand_in;)
        })
    }
}

fn must_lend(input: &FnArg, usage: &dyn Fn(&Ident) -> Use) -> bool {
    let is_recovered = |name: &Ident| usage(name) == Use::Recovery;
    !is_trivially_copied(input)
        && match input {
            FnArg::Receiver(receiver) => is_recovered(&receiver.self_token.into()),
            FnArg::Typed(parameter) => pattern::names(&parameter.pat).iter().any(is_recovered),
        }
}

/// Whether a `move` block just copies the argument, so that there is nothing to arrange.
fn is_trivially_copied(input: &FnArg) -> bool {
    let parameter = match input {
        FnArg::Typed(parameter) => parameter,
        FnArg::Receiver(it) => return matches!(it.kind, ReceiverKind::Reference(_, _, None)),
    };
    matches!(&*parameter.pat, Pat::Ident(binding) if binding.mutability.is_none())
        && match &*parameter.ty {
            Type::Reference(reference) => reference.mutability.is_none(),
            Type::Path(ty) => SCALARS.iter().any(|scalar| ty.path.is_ident(scalar)),
            _ => false,
        }
}

fn is_plain_name(pattern: &Pat) -> bool {
    matches!(pattern, Pat::Ident(binding) if binding.by_ref.is_none() && binding.subpat.is_none())
}

/// The parameter's attributes that must also apply where it is declared again.
fn declaration_attributes(parameter: &mut PatType) -> Vec<Attribute> {
    for attribute in &mut parameter.attrs {
        // The lint now fires in only one of the places, which would leave the others unfulfilled.
        if let Meta::List(list) = &mut attribute.meta
            && list.path.is_ident("expect")
        {
            list.path = parse_quote_spanned!(Span::mixed_site()=> allow);
        }
    }
    let applies = |attribute: &&Attribute| {
        ["cfg", "allow", "warn", "deny"]
            .iter()
            .any(|name| attribute.path().is_ident(name))
    };
    parameter.attrs.iter().filter(applies).cloned().collect()
}
