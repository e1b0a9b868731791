//! Finds out which variables an expression may refer to, from its tokens alone.

use proc_macro2::{Ident, Spacing, TokenStream, TokenTree};
use syn::ext::IdentExt;

/// Whether any of `expressions` may use `variable`. Scopes are not tracked, so another variable
/// with the same name also counts.
pub(crate) fn any<'a>(
    expressions: impl IntoIterator<Item = &'a TokenStream>,
    variable: &Ident,
) -> bool {
    let mut expressions = expressions.into_iter();
    expressions.any(|tokens| mentions(tokens.clone(), &variable.unraw().to_string()))
}

fn mentions(tokens: TokenStream, name: &str) -> bool {
    // Whether the previous token was the dot of a member access.
    let mut is_member = false;
    // Whether the previous token was the first dot of `..`.
    let mut is_in_range = false;
    for token in tokens {
        let found = match &token {
            TokenTree::Ident(ident) => !is_member && ident.unraw() == name,
            TokenTree::Group(group) => mentions(group.stream(), name),
            // A format string captures variables too.
            TokenTree::Literal(literal) => {
                let text = literal.to_string();
                text.contains(&format!("{{{name}}}")) || text.contains(&format!("{{{name}:"))
            }
            TokenTree::Punct(_) => false,
        };
        if found {
            return true;
        }
        // `a.name` is a member, but `a..name` is not.
        (is_member, is_in_range) = match &token {
            TokenTree::Punct(dot) if dot.as_char() == '.' => {
                (!is_in_range, dot.spacing() == Spacing::Joint)
            }
            _ => (false, false),
        };
    }
    false
}

#[cfg(test)]
mod tests {
    use super::mentions;

    #[test]
    fn finds_variables_but_not_members_or_plain_text() {
        let uses_id = |code: &str| mentions(code.parse().unwrap(), "id");
        for code in [
            "id",
            "f([r#id])",
            "0..id",
            "format!(\"{id}\")",
            "format!(\"{id:?}\")",
        ] {
            assert!(uses_id(code), "{code}");
        }
        for code in ["ids", "a.id", "a?.id()", "\"id\"", "format!(\"{ids}\")"] {
            assert!(!uses_id(code), "{code}");
        }
    }
}
