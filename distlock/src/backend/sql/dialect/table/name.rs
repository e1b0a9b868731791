//! Checks the value of the URL option `table`.

use crate::types::error::{Error, Result};

/// PostgreSQL would cut a longer name short without an error. MySQL allows one more.
const MAX_LENGTH: usize = 63;

/// Both parts have only characters that need no escape inside any kind of quotes.
pub(crate) struct TableName {
    pub(crate) schema: Option<String>,
    pub(crate) name: String,
}

impl TableName {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let (schema, name) = match text.split_once('.') {
            Some((schema, name)) => (Some(schema), name),
            None => (None, text),
        };
        Ok(Self {
            schema: schema.map(identifier).transpose()?,
            name: identifier(name)?,
        })
    }
}

/// Accepts a name with or without the quotes of either server.
fn identifier(text: &str) -> Result<String> {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    let name = inside('"').or_else(|| inside('`')).unwrap_or(text);
    match is_identifier(name) {
        true => Ok(name.to_owned()),
        false => Err(Error::config(format!(
            "URL option table must be name or schema.name, where each has 1 to {MAX_LENGTH} ASCII \
             letters, digits, `_`, `-` or `$`"
        ))),
    }
}

fn is_identifier(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-$".contains(&byte);
    (1..=MAX_LENGTH).contains(&name.len()) && name.bytes().all(is_allowed)
}
