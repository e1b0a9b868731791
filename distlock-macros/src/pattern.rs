//! Reading and rewriting the patterns of parameters.

use proc_macro2::Ident;
use syn::visit_mut::{self, VisitMut};
use syn::{FieldPat, Pat, PatIdent, PatOr, parse_quote};

/// Calls `visit` on each variable that `pattern` binds, in the order of declaration.
pub(crate) fn each_binding(pattern: &mut Pat, visit: impl FnMut(&mut PatIdent)) {
    struct Bindings<F>(F);

    impl<F: FnMut(&mut PatIdent)> VisitMut for Bindings<F> {
        fn visit_pat_ident_mut(&mut self, binding: &mut PatIdent) {
            self.0(binding);
            visit_mut::visit_pat_ident_mut(self, binding);
        }
    }

    Bindings(visit).visit_pat_mut(pattern);
}

/// The variables that `pattern` binds.
pub(crate) fn names(pattern: &Pat) -> Vec<Ident> {
    let mut names = Vec::new();
    each_binding(&mut pattern.clone(), |binding| {
        names.push(binding.ident.clone())
    });
    names
}

/// Rewrites `pattern` so that it matches a reference to the same value, and binds only the `wanted`
/// variables, by reference.
pub(crate) fn borrowing(pattern: &Pat, wanted: &[Ident]) -> Pat {
    struct Borrow<'a>(&'a [Ident]);

    impl VisitMut for Borrow<'_> {
        fn visit_pat_mut(&mut self, pattern: &mut Pat) {
            visit_mut::visit_pat_mut(self, pattern);
            // A pattern that matches a reference binds by reference already, and may not contain
            // `&`, `ref` or `mut`.
            match pattern {
                Pat::Reference(reference) => *pattern = (*reference.pat).clone(),
                Pat::Ident(binding) if self.0.contains(&binding.ident) => {
                    binding.by_ref = None;
                    binding.mutability = None;
                }
                Pat::Ident(binding) => {
                    *pattern = binding
                        .subpat
                        .take()
                        .map_or(parse_quote!(_), |(_, rest)| *rest);
                }
                _ => {}
            }
        }

        fn visit_field_pat_mut(&mut self, field: &mut FieldPat) {
            visit_mut::visit_field_pat_mut(self, field);
            // The shorthand `Point { x }` needs its colon once `x` has become `_`.
            if !matches!(*field.pat, Pat::Ident(_)) {
                field.colon_token.get_or_insert_default();
            }
        }
    }

    let mut pattern = pattern.clone();
    Borrow(wanted).visit_pat_mut(&mut pattern);
    pattern
}

/// Whether `pattern` contains alternatives such as `A(x) | B(x)`, in which a name that appears
/// twice is a single variable.
pub(crate) fn has_alternatives(pattern: &Pat) -> bool {
    struct Search(bool);

    impl VisitMut for Search {
        fn visit_pat_or_mut(&mut self, _: &mut PatOr) {
            self.0 = true;
        }
    }

    let mut search = Search(false);
    search.visit_pat_mut(&mut pattern.clone());
    search.0
}
