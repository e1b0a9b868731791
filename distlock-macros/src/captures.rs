//! Decides how the function's arguments reach the locked body.
//!
//! The body runs in an `async` block or a closure. Unlike a function, those capture only the variables
//! that they use, and drop them in an order of their own. So the generated body starts by declaring
//! each parameter again (`let name = name;`), as the compiler does for an `async fn`. The arguments
//! then drop in the usual order, and before the lock is released.
//!
//! An argument that `or_else` uses must outlive the body, so the body borrows that one instead. A
//! detached body cannot borrow, and gets a copy.

use proc_macro2::{Group, Ident, Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Attribute, FnArg, Meta, Pat, PatType, ReceiverKind, Type, parse_quote_spanned};

use crate::body::Body;
use crate::function::Function;
use crate::{async_trait, pattern};

/// Primitive types that are `Copy`, so that their drop order does not matter.
const SCALARS: &[&str] = &[
    "bool", "char", "i8", "i16", "i32", "i64", "i128", "isize", "u8", "u16", "u32", "u64", "u128",
    "usize",
];

/// How the attribute's options use a variable, from the least demanding use to the most.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Use {
    None,
    /// A placeholder in a key uses it, and needs only a reference.
    Key,
    /// An expression that runs before the body uses it, such as the value of `ttl` or `locker`.
    Request,
    /// `or_else` uses it, and may run after the body has been dropped.
    OrElse,
}

/// A parameter's pattern that this macro or `#[async_trait]` has moved into the body.
pub(crate) struct MovedPattern {
    /// The generated name that stands in the signature in place of the pattern.
    parameter: Ident,
    pattern: Pat,
}

/// How the locked body captures the arguments.
#[derive(Default)]
pub(crate) struct Captures {
    /// Whether the body borrows some arguments, and so cannot be a `move` block.
    pub(crate) borrows_arguments: bool,
    moved_patterns: Vec<MovedPattern>,
    /// The statements at the start of the body that declare the parameters again.
    pub(crate) declarations: TokenStream,
    /// `self`, if the body must own it. It is kept apart because `let self = self;` is not valid.
    pub(crate) owned_receiver: Option<Ident>,
}

/// The patterns that `#[async_trait]` has moved into the body.
pub(crate) fn moved_patterns(function: &Function, body: &Body) -> Vec<MovedPattern> {
    let Body::Returned { block, .. } = body else {
        return Vec::new();
    };
    variables(function, &[])
        .into_iter()
        .filter_map(|parameter| {
            let pattern = async_trait::moved_pattern(block, &parameter)?;
            Some(MovedPattern { parameter, pattern })
        })
        .collect()
}

/// Every variable that the signature binds, including `self`. For a moved pattern these are the
/// names that the user wrote, and not the generated one.
pub(crate) fn variables(function: &Function, moved_patterns: &[MovedPattern]) -> Vec<Ident> {
    let of_input = |input: &FnArg| match input {
        FnArg::Receiver(receiver) => vec![receiver.self_token.into()],
        FnArg::Typed(parameter) => pattern::names(&parameter.pat),
    };
    let as_written = |name: Ident| match moved_patterns.iter().find(|it| it.parameter == name) {
        Some(moved) => pattern::names(&moved.pattern),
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

impl Captures {
    /// The captures of a returned `async move` block. Nothing is declared again, because such a
    /// block already captures the arguments as its author intended.
    ///
    /// It also returns the block, changed so that an argument which only the options use is not
    /// reported as unused.
    pub(crate) fn of_returned_block(
        mut block: Group,
        variables: &[Ident],
        moved_patterns: Vec<MovedPattern>,
        usage: &dyn Fn(&Ident) -> Use,
    ) -> (Self, Group) {
        for variable in variables
            .iter()
            .filter(|it| usage(it) > Use::None && *it != "self")
        {
            let origin = moved_patterns
                .iter()
                .find(|it| pattern::names(&it.pattern).contains(variable));
            let parameter = origin.map_or(variable, |it| &it.parameter);
            block = async_trait::mark_as_used(&block, parameter, variable).unwrap_or(block);
        }
        (
            Self {
                moved_patterns,
                ..Self::default()
            },
            block,
        )
    }

    /// Generates statements that borrow the `wanted` variables of the moved patterns. The key and
    /// the other options need them before the body, where those patterns are not bound yet.
    pub(crate) fn borrow_statements(&self, wanted: &dyn Fn(&Ident) -> bool) -> TokenStream {
        self.moved_patterns
            .iter()
            .filter_map(|it| it.borrow_statement(wanted))
            .collect()
    }

    /// The captures of an `async fn` or a blocking function. This also changes the signature, because
    /// a `mut` or a whole pattern may move from there into the body.
    pub(crate) fn of_whole_body(
        function: &mut Function,
        usage: &dyn Fn(&Ident) -> Use,
        is_detached: bool,
    ) -> Self {
        // A macro that expands after this one may refer to the names in the signature.
        let keep_patterns = function.has_other_attribute_macro();
        let inputs = &mut function.signature.inputs;
        let mut captures = Self {
            borrows_arguments: !is_detached
                && inputs.iter().any(|input| must_be_borrowed(input, usage)),
            ..Self::default()
        };
        for (position, input) in inputs.iter_mut().enumerate() {
            if !captures.borrows_arguments && is_trivially_copied(input) {
                continue;
            }
            match input {
                FnArg::Receiver(receiver) => {
                    let name = receiver.self_token.into();
                    captures.owned_receiver = (usage(&name) < Use::OrElse).then_some(name);
                }
                FnArg::Typed(parameter) => {
                    let names = pattern::names(&parameter.pat);
                    let needs_names = is_plain_name(&parameter.pat)
                        || names
                            .iter()
                            .any(|name| keep_patterns || usage(name) >= Use::Request);
                    if needs_names {
                        captures.move_variables(parameter, usage);
                    } else {
                        captures.move_whole(parameter, position, usage);
                    }
                }
            }
        }
        captures
    }

    /// Leaves the pattern in the signature, and moves the variables that it binds into the body,
    /// except for those that `or_else` uses.
    fn move_variables(&mut self, parameter: &mut PatType, usage: &dyn Fn(&Ident) -> Use) {
        let attributes = declaration_attributes(parameter);
        let has_alternatives = pattern::has_alternatives(&parameter.pat);
        let mut moved = Vec::new();
        pattern::each_binding(&mut parameter.pat, |binding| {
            let name = &binding.ident;
            if usage(name) == Use::OrElse {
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
            self.mark_as_used(name, usage);
        });
    }

    /// Moves the whole argument and its pattern into the body, so that the parts which the pattern
    /// does not bind are dropped there too.
    fn move_whole(
        &mut self,
        parameter: &mut PatType,
        position: usize,
        usage: &dyn Fn(&Ident) -> Use,
    ) {
        let attributes = declaration_attributes(parameter);
        let generated = format_ident!("__arg{position}", span = Span::mixed_site());
        // The parentheses keep `#[tracing::instrument]` from recording the generated name as a
        // field.
        let hidden = parse_quote_spanned!(Span::mixed_site()=> (#generated));
        let pattern = std::mem::replace(&mut *parameter.pat, hidden);
        self.declarations
            .extend(quote_spanned! {Span::mixed_site()=>
                    #(#attributes)* #[allow(unused_mut)] let mut #generated = #generated;
            });
        if matches!(pattern, Pat::Wild(_)) {
            return;
        }
        self.declarations
            .extend(quote_spanned! {Span::mixed_site()=>
                #(#attributes)* let #pattern = #generated;
            });
        for name in pattern::names(&pattern) {
            self.mark_as_used(&name, usage);
        }
        self.moved_patterns.push(MovedPattern {
            parameter: generated,
            pattern,
        });
    }

    /// Keeps the compiler from reporting an argument as unused when only the options use it.
    fn mark_as_used(&mut self, name: &Ident, usage: &dyn Fn(&Ident) -> Use) {
        if usage(name) > Use::None {
            self.declarations
                .extend(quote_spanned!(Span::mixed_site()=> let _ = &#name;));
        }
    }
}

impl MovedPattern {
    fn borrow_statement(&self, is_wanted: &dyn Fn(&Ident) -> bool) -> Option<TokenStream> {
        let mut wanted = pattern::names(&self.pattern);
        wanted.retain(is_wanted);
        (!wanted.is_empty()).then(|| {
            let (pattern, parameter) =
                (pattern::borrowing(&self.pattern, &wanted), &self.parameter);
            quote_spanned!(Span::mixed_site()=> let #pattern = &#parameter;)
        })
    }
}

/// Whether the body has to borrow the argument, because `or_else` needs it and it is not copied.
fn must_be_borrowed(input: &FnArg, usage: &dyn Fn(&Ident) -> Use) -> bool {
    let is_used_by_or_else = |name: &Ident| usage(name) == Use::OrElse;
    !is_trivially_copied(input)
        && match input {
            FnArg::Receiver(receiver) => is_used_by_or_else(&receiver.self_token.into()),
            FnArg::Typed(parameter) => pattern::names(&parameter.pat)
                .iter()
                .any(is_used_by_or_else),
        }
}

/// Whether the argument is an immutable shared reference or scalar. A `move` block simply copies
/// such an argument, so it need not be declared again.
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

/// Returns the parameter's attributes that must also apply where it is declared again. It changes
/// `#[expect]` to `#[allow]`, on the parameter too.
fn declaration_attributes(parameter: &mut PatType) -> Vec<Attribute> {
    for attribute in &mut parameter.attrs {
        // The lint fires on only one of the declarations, so an `expect` on the others would warn.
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
