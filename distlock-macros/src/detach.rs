//! Checks that the arguments of a function with `detach` can move to a task of its own.
//!
//! The compiler would refuse the others too, but it would point at the attribute and not at the
//! argument. A borrow is found here, from the signature. The rest needs types, so it is checked by
//! generated calls.

use proc_macro2::{Ident, Span, TokenStream};
use quote::quote_spanned;
use syn::spanned::Spanned;
use syn::visit_mut::{self, VisitMut};
use syn::{Error, FnArg, Lifetime, ReceiverKind, Result, Type};

use crate::captures::Use;
use crate::function::Function;
use crate::pattern;

/// Fails at the first argument whose type has a reference or a lifetime other than `'static`.
pub(crate) fn reject_borrowed_arguments(function: &Function) -> Result<()> {
    for input in &function.signature.inputs {
        let (is_borrowed, fix) = match input {
            FnArg::Receiver(receiver) => {
                let is_borrowed = match &receiver.kind {
                    ReceiverKind::Reference(_, lifetime, _) => !is_static(lifetime.as_ref()),
                    ReceiverKind::Typed(_, ty) => borrows(ty),
                    _ => false,
                };
                (is_borrowed, "write `self: Arc<Self>`")
            }
            FnArg::Typed(parameter) => (
                borrows(&parameter.ty),
                "take an owned value, such as a `String` or an `Arc`",
            ),
        };
        if is_borrowed {
            let message = format!(
                "with `detach`, every argument must be `Send + 'static`, and this one is borrowed; \
                 {fix}"
            );
            return Err(Error::new_spanned(input, message));
        }
    }
    Ok(())
}

/// Generates a check of each variable that the signature binds, whose error points at that argument.
pub(crate) fn type_checks(
    function: &Function,
    usage: &dyn Fn(&Ident) -> Use,
    krate: &TokenStream,
) -> TokenStream {
    let mut checks = TokenStream::new();
    for input in &function.signature.inputs {
        let (names, attributes, location) = match input {
            FnArg::Receiver(it) => (vec![it.self_token.into()], &it.attrs, it.self_token.span),
            FnArg::Typed(it) => (pattern::names(&it.pat), &it.attrs, it.ty.span()),
        };
        let conditions = Vec::from_iter(attributes.iter().filter(|it| it.path().is_ident("cfg")));
        for mut name in names {
            name.set_span(name.span().located_at(location));
            let check = match usage(&name) {
                Use::OrElse => ["copyable", "detachable"].as_slice(),
                _ => &["detachable"],
            };
            let site = Span::mixed_site().located_at(location);
            for check in check.iter().map(|it| Ident::new(it, site)) {
                checks.extend(quote_spanned! {site=>
                    #(#conditions)*
                    #[allow(clippy::used_underscore_binding)]
                    #krate::__private::#check(&#name);
                });
            }
        }
    }
    checks
}

fn is_static(lifetime: Option<&Lifetime>) -> bool {
    lifetime.is_some_and(|it| it.ident == "static")
}

fn borrows(ty: &Type) -> bool {
    let mut search = Borrows(false);
    search.visit_type_mut(&mut ty.clone());
    search.0
}

/// Searches a type for a borrow. It skips the types of functions and the bounds of traits, where a
/// lifetime may belong to a call and not to the value.
struct Borrows(bool);

impl VisitMut for Borrows {
    fn visit_type_mut(&mut self, ty: &mut Type) {
        match ty {
            Type::Reference(it) if !is_static(it.lifetime.as_ref()) => self.0 = true,
            Type::FnPtr(_) | Type::ImplTrait(_) | Type::TraitObject(_) => {}
            _ => visit_mut::visit_type_mut(self, ty),
        }
    }

    fn visit_lifetime_mut(&mut self, lifetime: &mut Lifetime) {
        self.0 |= !is_static(Some(lifetime));
    }
}
