//! Generates the code that renders an attribute's keys and makes its request.
//!
//! The user's expressions are evaluated once each, in this order: `when`, `with`, `each`, `locker` and
//! the settings. If `when` is false, `with` and `each` are not evaluated. If there is no key, the
//! settings are not.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote_spanned};

use crate::definition::Definition;
use crate::key::Key;
use crate::options::{Setting, Value};
use crate::validate::Lock;

/// Generates an expression of the type `Result<LockRequest, NoRequest>`.
pub(crate) fn expression(lock: &Lock, krate: &TokenStream) -> TokenStream {
    let site = Span::mixed_site();
    let keys = match lock.options.when.is_none() && lock.options.each.is_empty() {
        true => fixed_keys(lock, krate),
        false => key_list(lock, krate),
    };
    let request = match &lock.options.locker {
        Some(locker) => quote_spanned!(site=> #keys.on(&(#locker))),
        None => quote_spanned!(site=> #keys.on_global()),
    };
    if lock.options.settings.is_empty() {
        return request;
    }
    let settings = (lock.options.settings.iter()).map(|it| setting_call(it, krate));
    quote_spanned! {site=>
        match #request {
            ::core::result::Result::Ok(it) => ::core::result::Result::Ok(it #(#settings)*),
            failed => failed,
        }
    }
}

/// Generates the keys of an attribute that always has one for each template.
fn fixed_keys(lock: &Lock, krate: &TokenStream) -> TokenStream {
    let site = Span::mixed_site();
    let (label, keys) = (lock.label(), lock.keys.iter().map(|key| key.render(krate)));
    let keys = quote_spanned!(site=> #krate::__private::Keys(#label, [#(#keys),*]));
    if lock.options.with.is_empty() {
        return keys;
    }
    let keys = with_definitions(&lock.options.with, keys);
    quote_spanned!(site=> (#keys))
}

/// Generates the keys of an attribute with `when` or `each`.
fn key_list(lock: &Lock, krate: &TokenStream) -> TokenStream {
    let site = Span::mixed_site();
    let each = &lock.options.each;
    let push = |is_wanted: &dyn Fn(&Key) -> bool| {
        let keys = lock.keys.iter().filter(|key| is_wanted(key));
        let keys = keys.map(|key| key.render(krate));
        quote_spanned!(site=> #(keys.push(#keys);)*)
    };
    let mut statements = push(&|key| !each.iter().any(|it| key.uses(&it.name)));
    for Definition { name, value } in each {
        let statement = push(&|key| key.uses(name));
        statements.extend(quote_spanned! {site=>
            #krate::__private::for_each(#value, |#name| { #statement });
        });
    }
    let statements = with_definitions(&lock.options.with, quote_spanned!(site=> { #statements }));
    let statements = match &lock.options.when {
        Some(when) => quote_spanned! {site=>
            let is_locked: bool = #when;
            if is_locked { #statements }
        },
        None => statements,
    };
    let label = lock.label();
    quote_spanned! {site=>
        ({
            let mut keys = #krate::__private::KeyList::new(#label);
            #statements
            keys
        })
    }
}

/// Generates `inner` with each name bound to a reference to its value, so that no argument is moved.
/// A `match` keeps the value's temporaries alive, as in `name().trim()`, which a `let` would not.
fn with_definitions(with: &[Definition], inner: TokenStream) -> TokenStream {
    let bind = |inner, Definition { name, value }: &Definition| quote_spanned!(Span::mixed_site()=> match &(#value) { #name => #inner });
    with.iter().rev().fold(inner, bind)
}

/// Generates one method call on the request, such as `.ttl(..)`.
fn setting_call(Setting { method, value }: &Setting, krate: &TokenStream) -> TokenStream {
    let site = Span::mixed_site();
    let value = match value {
        Value::None => TokenStream::new(),
        Value::Duration(duration) => {
            let (seconds, nanos) = (duration.as_secs(), duration.subsec_nanos());
            quote_spanned!(site=> ::core::time::Duration::new(#seconds, #nanos))
        }
        Value::OnLost(variant) => quote_spanned!(site=> #krate::OnLost::#variant),
        Value::Expression(expression) => expression.to_token_stream(),
    };
    quote_spanned!(site=> .#method(#value))
}
