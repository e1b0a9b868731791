//! Parses the options between the attribute's parentheses.

use std::time::Duration;

use proc_macro2::{Delimiter, Ident, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Error, Expr, ExprLit, Lit, LitStr, Path, Result, Token};

use crate::definition::{self, Definition};
use crate::duration::{self, MIN_LEASE};
use crate::suggest;

/// The name of each option, with an example value for error messages. A flag has none.
const OPTIONS: &[(&str, &str)] = &[
    ("key", "\"order:<id>\""),
    ("with", "shop = current_shop()"),
    ("each", "sku in &cart.skus"),
    ("when", "!cart.is_sample"),
    ("ttl", "\"30s\""),
    ("wait", "\"5s\""),
    ("max_hold", "\"10m\""),
    ("min_hold", "\"50s\""),
    ("release_on_err", ""),
    ("shared", ""),
    ("permits", "5"),
    ("lease", "lease"),
    ("on_lost", "\"finish\""),
    ("detach", ""),
    ("or_else", "|error| .."),
    ("locker", "self.locks"),
    ("crate", "::distlock"),
];

#[derive(Default)]
pub(crate) struct Options {
    /// The key templates. It is empty if `key` is missing.
    pub(crate) keys: Vec<LitStr>,
    pub(crate) with: Vec<Definition>,
    pub(crate) each: Vec<Definition>,
    pub(crate) when: Option<TokenStream>,
    /// Only the settings that the user wrote, so that the locker's defaults apply to the others.
    pub(crate) settings: Vec<Setting>,
    pub(crate) lease: Option<Ident>,
    pub(crate) or_else: Option<TokenStream>,
    pub(crate) locker: Option<TokenStream>,
    krate: Option<Path>,
    /// Each option that was written, with the location of its name.
    written: Vec<(&'static str, Span)>,
}

/// A call of one method on the lock request.
pub(crate) struct Setting {
    pub(crate) method: Ident,
    pub(crate) value: Value,
}

/// The argument of a [`Setting`]'s method.
pub(crate) enum Value {
    None,
    Duration(Duration),
    OnLost(Ident),
    Expression(TokenStream),
}

impl Options {
    /// Returns the options that could be parsed, and the first error if there was one. Parsing goes
    /// on after an error, because `fallback` needs `lease` and `crate` wherever they stand.
    pub(crate) fn parse(tokens: TokenStream) -> (Self, Result<()>) {
        let mut options = Self::default();
        let mut first_error = Ok(());
        let parser = |input: ParseStream| {
            while !input.is_empty() {
                if let Err(error) = options.parse_one(input) {
                    first_error = first_error.clone().and(Err(error));
                    while !input.is_empty() && !input.peek(Token![,]) {
                        input.parse::<TokenTree>()?;
                    }
                }
                input.parse::<Option<Token![,]>>()?;
            }
            Ok(())
        };
        let outcome = parser.parse2(tokens);
        (options, first_error.and(outcome))
    }

    /// The path by which generated code names the `distlock` crate.
    pub(crate) fn krate(&self) -> TokenStream {
        let path = self.krate.as_ref();
        path.map_or_else(|| quote!(::distlock), Path::to_token_stream)
    }

    /// Where the option `name` was written, if it was.
    pub(crate) fn find(&self, name: &str) -> Option<Span> {
        let found = self.written.iter().find(|(written, _)| *written == name);
        found.map(|&(_, span)| span)
    }

    /// Whether `on_lost = "cancel"` was written.
    pub(crate) fn asks_to_cancel(&self) -> bool {
        let is_cancel = |it: &Setting| matches!(&it.value, Value::OnLost(it) if it == "Cancel");
        self.settings.iter().any(is_cancel)
    }

    /// The definitions of `with` and then those of `each`, which is the order of their evaluation.
    pub(crate) fn definitions(&self) -> impl Iterator<Item = &Definition> {
        self.with.iter().chain(&self.each)
    }

    /// The user's expressions that run before the lock is acquired.
    pub(crate) fn request_expressions(&self) -> impl Iterator<Item = &TokenStream> {
        let settings = self
            .settings
            .iter()
            .filter_map(|setting| match &setting.value {
                Value::Expression(expression) => Some(expression),
                _ => None,
            });
        let definitions = self.definitions().map(|it| &it.value);
        (settings.chain(definitions).chain(&self.when)).chain(&self.locker)
    }

    /// Parses one option, up to its comma.
    fn parse_one(&mut self, input: ParseStream) -> Result<()> {
        let ident = input.call(Ident::parse_any).map_err(|error| {
            Error::new(
                error.span(),
                "expected an option, such as `key = \"order:<id>\"`",
            )
        })?;
        let &(name, example) = OPTIONS
            .iter()
            .find(|(name, _)| ident == name)
            .ok_or_else(|| unknown_option(&ident))?;
        let is_list = ["with", "each"].contains(&name);
        if self.find(name).is_some() {
            let fix = match is_list {
                true => "put all of its names in one, with commas between them",
                false => "remove one",
            };
            let message = format!("`{name}` is given twice; {fix}");
            return Err(Error::new(ident.span(), message));
        }
        self.written.push((name, ident.span()));
        if self.find("shared").is_some()
            && self.find("permits").is_some()
            && ["shared", "permits"].contains(&name)
        {
            let message =
                "`shared` admits any number of holders and `permits` a limited one; remove one";
            return Err(Error::new(ident.span(), message));
        }
        if is_list {
            return self.parse_definitions(input, &ident, example);
        }
        if example.is_empty() {
            if name == "shared" {
                self.set(name, Value::None);
            }
            return match input.peek(Token![=]) {
                true => Err(input.error(format!("`{name}` takes no value; write just `{name}`"))),
                false => end_of_option(input),
            };
        }
        if input.parse::<Token![=]>().is_err() || input.is_empty() || input.peek(Token![,]) {
            let message = format!("`{name}` needs a value; write `{name} = {example}`");
            return Err(Error::new(ident.span(), message));
        }

        let value = ungroup(input.parse()?);
        let expected = |what: &str| {
            let message = format!("`{name}` takes {what}; write `{name} = {example}`");
            Error::new_spanned(&value, message)
        };
        match name {
            "key" => {
                self.keys = templates(&value)
                    .ok_or_else(|| expected("a string literal, or a list of one or more"))?
            }
            "min_hold" => self.set(name, duration_value(name, &value, Duration::ZERO)?),
            "permits" => {
                if matches!(&value, Expr::Lit(ExprLit { lit, .. }) if !is_count(lit)) {
                    return Err(expected("a whole number from 1 up"));
                }
                self.set(name, Value::Expression(value.to_token_stream()));
            }
            "ttl" | "max_hold" => self.set(name, duration_value(name, &value, MIN_LEASE)?),
            "wait" if string_literal(&value).is_some_and(|text| text.value() == "forever") => {
                self.set("wait_forever", Value::None);
            }
            "wait" => self.set(name, duration_value(name, &value, Duration::ZERO)?),
            "on_lost" => {
                let variant = match string_literal(&value).map(|text| text.value()).as_deref() {
                    Some("cancel") => "Cancel",
                    Some("finish") => "Finish",
                    _ => return Err(expected("\"cancel\" or \"finish\"")),
                };
                self.set(name, Value::OnLost(Ident::new(variant, Span::mixed_site())));
            }
            "lease" => {
                let name = syn::parse2(value.to_token_stream());
                self.lease = Some(name.map_err(|_| expected("a variable name"))?);
            }
            "crate" => {
                let path = Path::parse_mod_style.parse2(value.to_token_stream());
                self.krate = Some(path.map_err(|_| expected("a path"))?);
            }
            "when" if !matches!(&value, Expr::Lit(it) if !matches!(it.lit, Lit::Bool(_))) => {
                self.when = Some(value.into_token_stream());
            }
            _ if matches!(value, Expr::Lit(_)) => return Err(expected("code, not a literal")),
            "or_else" => self.or_else = Some(value.into_token_stream()),
            _ => self.locker = Some(value.into_token_stream()),
        }
        if let (Some(min), Some(max)) = (
            self.literal_duration("min_hold"),
            self.literal_duration("max_hold"),
        ) && min > max
            && name.ends_with("_hold")
        {
            let message =
                "`min_hold` is longer than `max_hold`; shorten the one or lengthen the other";
            return Err(Error::new(ident.span(), message));
        }
        end_of_option(input)
    }

    /// Parses the parentheses after `with` or `each`.
    fn parse_definitions(
        &mut self,
        input: ParseStream,
        option: &Ident,
        example: &str,
    ) -> Result<()> {
        let usage = format!("`{option}` takes names and values; write `{option}({example})`");
        let Some((list, ..)) = input.cursor().group(Delimiter::Parenthesis) else {
            return Err(Error::new(option.span(), usage));
        };
        let list = list.token_stream();
        input.parse::<TokenTree>()?;
        let definitions = definition::parse_list(option, list, &usage)?;
        match option == "each" {
            true => self.each = definitions,
            false => self.with = definitions,
        }
        end_of_option(input)
    }

    /// The value of the setting `method`, if it was written as a string and so is known already.
    fn literal_duration(&self, method: &str) -> Option<Duration> {
        match self.settings.iter().find(|it| it.method == method)?.value {
            Value::Duration(duration) => Some(duration),
            _ => None,
        }
    }

    fn set(&mut self, method: &str, value: Value) {
        let method = Ident::new(method, Span::mixed_site());
        self.settings.push(Setting { method, value });
    }
}

fn end_of_option(input: ParseStream) -> Result<()> {
    if input.is_empty() || input.peek(Token![,]) {
        Ok(())
    } else {
        Err(input.error("expected `,` between options"))
    }
}

fn templates(value: &Expr) -> Option<Vec<LitStr>> {
    match value {
        Expr::Array(list) if !list.elems.is_empty() => list
            .elems
            .iter()
            .map(|item| string_literal(&ungroup(item.clone())))
            .collect(),
        _ => string_literal(value).map(|template| vec![template]),
    }
}

fn is_count(literal: &Lit) -> bool {
    matches!(literal, Lit::Int(int) if int.base10_parse::<usize>().is_ok_and(|count| count > 0))
}

fn unknown_option(ident: &Ident) -> Error {
    let names: Vec<_> = OPTIONS.iter().map(|(name, _)| *name).collect();
    let fix = match suggest::misspelling_of(&ident.to_string(), &names) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("the options are {}", suggest::list(&names)),
    };
    Error::new(ident.span(), format!("unknown option `{ident}`; {fix}"))
}

/// Parses the value of a duration option. A literal is checked now, and any other expression is
/// checked at run time.
fn duration_value(option: &str, value: &Expr, minimum: Duration) -> Result<Value> {
    let Expr::Lit(ExprLit { lit, .. }) = value else {
        return Ok(Value::Expression(value.to_token_stream()));
    };
    let number = |digits: &str| match lit.suffix() {
        unit @ ("ms" | "s" | "m" | "h") => {
            format!("a duration goes in quotes; write \"{digits}{unit}\"")
        }
        _ => duration::missing_unit(option, digits),
    };
    let parsed = match lit {
        Lit::Str(text) => duration::parse(option, &text.value(), minimum),
        Lit::Int(int) => Err(number(int.base10_digits())),
        Lit::Float(float) => Err(number(float.base10_digits())),
        _ => Err(format!(
            "`{option}` takes a duration; write `{option} = \"30s\"`"
        )),
    };
    parsed
        .map(Value::Duration)
        .map_err(|message| Error::new(lit.span(), message))
}

fn string_literal(value: &Expr) -> Option<LitStr> {
    match value {
        Expr::Lit(ExprLit {
            lit: Lit::Str(text),
            ..
        }) => Some(text.clone()),
        _ => None,
    }
}

/// Looks through the invisible groups that `macro_rules!` puts around a fragment.
fn ungroup(mut value: Expr) -> Expr {
    while let Expr::Group(group) = value {
        value = *group.expr;
    }
    value
}
