//! Parses a key template such as `order:<order.id>`. It works on plain strings, not on tokens.
//!
//! A placeholder is a name with optional fields and method calls between `<` and `>`. A literal
//! bracket is doubled.

#[cfg(test)]
mod tests;

use std::mem;

const MAX_KEY_BYTES: usize = 4096;

/// A template: leading text, then each placeholder with the text that follows it.
#[derive(Debug, PartialEq)]
pub(crate) struct Template {
    pub(crate) head: String,
    pub(crate) tail: Vec<(Placeholder, String)>,
}

/// A placeholder such as `<root.field.0.method()>`. Its names are stored without any `r#` prefix.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Placeholder {
    pub(crate) root: String,
    pub(crate) fields: Vec<Field>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Field {
    Named(String),
    Index(u16),
    /// A call of the method with this name, with no arguments.
    Method(String),
}

impl Template {
    /// The error is a message for the user.
    pub(crate) fn parse(source: &str) -> Result<Self, String> {
        if source.is_empty() {
            return Err("the key is empty; name what is locked, such as \"order:<id>\"".into());
        }
        let (head, mut rest) = split_text(source)?;
        let mut tail = Vec::new();
        while let Some(opened) = rest.strip_prefix('<') {
            let (inside, after) = split_placeholder(opened)?;
            let placeholder = Placeholder::parse(inside)?;
            let (text, next) = split_text(after)?;
            if text.is_empty() && !next.is_empty() {
                return Err(format!(
                    "nothing separates `<{inside}>` from the next placeholder, so 1 and 23 would \
                     share a key with 12 and 3; put `:` between them"
                ));
            }
            tail.push((placeholder, text));
            rest = next;
        }
        let template = Self { head, tail };
        let length: usize = template.texts().map(str::len).sum();
        if length > MAX_KEY_BYTES {
            return Err(format!(
                "the key has {length} bytes of text; shorten it to {MAX_KEY_BYTES} or fewer"
            ));
        }
        Ok(template)
    }

    /// Rejects `{id}` and `#id` if `id` is an argument. Other libraries write placeholders that
    /// way, but here they are plain text, so every call would share one lock.
    pub(crate) fn reject_other_placeholder_styles(&self, arguments: &[&str]) -> Result<(), String> {
        for text in self.texts() {
            for (at, opener) in text.match_indices(['{', '#']) {
                let rest = &text[at + 1..];
                let path = leading_path(rest);
                let root = path.split('.').next().unwrap_or(path);
                if !arguments.contains(&unraw(root)) {
                    continue;
                }
                let after = &rest[path.len()..];
                let written = match (opener, after.split_once('}')) {
                    ("#", _) => format!("#{path}"),
                    (_, Some((format, _))) if format.is_empty() || format.starts_with(':') => {
                        format!("{{{path}{format}}}")
                    }
                    _ => continue,
                };
                return Err(format!(
                    "`{written}` is plain text in a key, so every call would share one lock; \
                     write `<{path}>`"
                ));
            }
        }
        Ok(())
    }

    fn texts(&self) -> impl Iterator<Item = &str> {
        let tail = self.tail.iter().map(|(_, text)| text.as_str());
        [self.head.as_str()].into_iter().chain(tail)
    }
}

impl Placeholder {
    fn parse(inside: &str) -> Result<Self, String> {
        if inside.trim().is_empty() {
            return Err(
                "empty placeholder; name an argument in it, or write `<<>>` for \
                        literal brackets"
                    .into(),
            );
        }
        let malformed = || match inside.contains(['(', '[']) || inside.contains("::") {
            true => format!(
                "`<{inside}>` is not a placeholder, which can only name fields and call methods \
                 with no arguments; compute it in `with(name = {inside})`, and write `<name>`"
            ),
            false => format!(
                "`<{inside}>` is not a placeholder; write `<arg>`, `<arg.field>` or \
                 `<arg.method()>`, or `<<` and `>>` for literal brackets"
            ),
        };
        let mut segments = inside.split('.');
        let root = segments.next().map(unraw).filter(|root| is_name(root));
        let fields: Option<_> = segments.map(Field::parse).collect();
        Ok(Self {
            root: root.ok_or_else(malformed)?.to_owned(),
            fields: fields.ok_or_else(malformed)?,
        })
    }
}

impl Field {
    fn parse(segment: &str) -> Option<Self> {
        if let Ok(index) = segment.parse::<u16>() {
            return (index.to_string() == segment).then_some(Self::Index(index));
        }
        let method = segment.strip_suffix("()");
        let name = unraw(method.unwrap_or(segment));
        // No field or method can have these names, and `Ident::new_raw` would panic on them.
        let reserved = matches!(name, "_" | "self" | "Self" | "super" | "crate");
        (is_name(name) && !reserved).then(|| match method {
            Some(_) => Self::Method(name.to_owned()),
            None => Self::Named(name.to_owned()),
        })
    }
}

/// Unescapes text up to the next placeholder, and returns it with what remains.
fn split_text(mut rest: &str) -> Result<(String, &str), String> {
    let mut text = String::new();
    while let Some(at) = rest.find(['<', '>']) {
        text.push_str(&rest[..at]);
        rest = &rest[at..];
        if rest.starts_with("<<") || rest.starts_with(">>") {
            text.push_str(&rest[..1]);
            rest = &rest[2..];
        } else if rest.starts_with('<') {
            return Ok((text, rest));
        } else {
            return Err("`>` closes no placeholder; write `>>` for a literal bracket".into());
        }
    }
    text.push_str(mem::take(&mut rest));
    Ok((text, rest))
}

/// Given the text after a `<`, returns the parts before and after the `>` that closes it.
fn split_placeholder(opened: &str) -> Result<(&str, &str), String> {
    opened
        .split_once('>')
        .filter(|(inside, _)| !inside.contains('<'))
        .ok_or_else(|| {
            format!(
                "unclosed placeholder `<{}`; close it with `>`, or write `<<` for a literal bracket",
                leading_path(opened)
            )
        })
}

/// The `name.field` at the start of `text`, which may be empty.
fn leading_path(text: &str) -> &str {
    let raw = text.len() - unraw(text).len();
    let rest = text[raw..].trim_start_matches(|c| c == '.' || unicode_ident::is_xid_continue(c));
    text[..text.len() - rest.len()].trim_end_matches('.')
}

fn unraw(name: &str) -> &str {
    name.strip_prefix("r#").unwrap_or(name)
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c| c == '_' || unicode_ident::is_xid_start(c))
        && text.chars().all(unicode_ident::is_xid_continue)
}
