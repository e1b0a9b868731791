//! Generates the locked function. In outline, its body becomes:
//!
//! ```text
//! let request = locker.lock(KEY).ttl(..);
//! match run(request, move |lease| async move { let argument = argument; BODY }).await {
//!     Ok(value) => value,
//!     Err(error) => or_else(error),
//! }
//! ```
//!
//! Generated variables have mixed-site spans, so the user's code cannot refer to them and lints do
//! not report them.

use proc_macro2::{Group, Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::{Result, Type};

use crate::body::Body;
use crate::captures::{self, Captures, Use};
use crate::function::Function;
use crate::options::{Options, Setting, Value};
use crate::validate::Lock;
use crate::{fallback, mentions};

/// Expands the attribute, together with any further `#[distributed_lock]` below it. After a mistake
/// it returns the first error and the function without its locks.
pub(crate) fn attribute(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut function: Function = match syn::parse2(item.clone()) {
        Ok(function) => function,
        Err(error) => {
            let error = error.into_compile_error();
            return quote!(#error #item);
        }
    };
    // Stacked attributes are expanded together, so that the top lock is acquired first. If each
    // expanded by itself, the bottom one would wrap the others.
    let mut written = vec![(options, Span::call_site())];
    written.extend(function.take_stacked_locks());

    let mut parsed = Ok(());
    let mut attributes = Vec::new();
    for (tokens, span) in written {
        let (options, outcome) = Options::parse(tokens);
        parsed = parsed.and(outcome);
        attributes.push((options, span));
    }
    parsed
        .and_then(|()| with_locks(&mut function, &attributes))
        .unwrap_or_else(|error| {
            fallback::without_locks(
                error,
                &function,
                attributes.iter().map(|(options, _)| options),
            )
        })
}

/// Generates the function with its body inside all the locks. The first attribute is the outermost.
fn with_locks(function: &mut Function, attributes: &[(Options, Span)]) -> Result<TokenStream> {
    let body = Body::find(function)?;
    let moved_patterns = captures::moved_patterns(function, &body);
    let variables = captures::variables(function, &moved_patterns);
    let mut locks = Vec::new();
    for (options, span) in attributes {
        locks.push(Lock::check(options, *span, function, &variables, &locks)?);
    }

    let usage = |variable: &Ident| usage(&locks, variable);
    let output = function.output();
    let (captures, mut statements) = match &body {
        Body::AsyncFn(block) => {
            let captures = Captures::of_async_fn(function, &usage);
            let statements = as_function_body(block, &captures, &output, &attributes[0].0);
            (captures, statements)
        }
        Body::Returned { block, .. } => {
            let (captures, block) =
                Captures::of_returned_block(block.clone(), &variables, moved_patterns, &usage);
            (captures, block.stream())
        }
    };
    for lock in locks.iter().rev() {
        statements = wrap_in_lock(lock, &statements, &captures, &output);
    }
    Ok(function.with_body(&body.replace(statements)))
}

/// The most demanding use that any of the attributes makes of `variable`.
fn usage(locks: &[Lock], variable: &Ident) -> Use {
    let options = || locks.iter().map(|lock| lock.options);
    if mentions::any(options().flat_map(|it| &it.or_else), variable) {
        Use::OrElse
    } else if mentions::any(options().flat_map(Options::request_expressions), variable) {
        Use::Request
    } else if locks.iter().any(|lock| lock.keys_use(variable)) {
        Use::Key
    } else {
        Use::None
    }
}

/// Generates statements for an `async` block in which `block` behaves as it did in the `async fn`,
/// with the same return type and the same drop order.
fn as_function_body(
    block: &Group,
    captures: &Captures,
    output: &Type,
    options: &Options,
) -> TokenStream {
    let krate = options.krate();
    let Captures {
        declarations,
        owned_receiver,
        ..
    } = captures;
    let receiver = owned_receiver.iter();
    // The `if false` branch never runs. It tells the compiler the return type, which `?` and
    // coercions need, and it makes the block capture all of `self` and not just some fields.
    //
    // The user's block is a match arm, so that its temporaries drop before the arguments in every
    // edition, and so that its braces are not linted as unused.
    quote_spanned! {Span::mixed_site()=>
        if false {
            #(let _whole = #receiver;)*
            return #krate::__private::stand_in::<#output>();
        }
        #declarations
        match () { () => #block }
    }
}

/// Generates code that runs `statements` under `lock`, and turns a lock error into a return value.
fn wrap_in_lock(
    lock: &Lock,
    statements: &TokenStream,
    captures: &Captures,
    output: &Type,
) -> TokenStream {
    let krate = lock.options.krate();
    let request = request_expression(lock, &krate);
    let borrow_statements = captures.borrow_statements(&|variable| {
        lock.keys_use(variable) || mentions::any(lock.options.request_expressions(), variable)
    });
    let site = Span::mixed_site();

    let body = match (&lock.options.lease, captures.borrows_arguments) {
        (None, false) => quote_spanned!(site=> move |_| async move { #statements }),
        (None, true) => quote_spanned!(site=> |_| async { #statements }),
        (Some(name), false) => quote_spanned!(site=> move |#name| async move { #statements }),
        (Some(name), true) => {
            quote_spanned!(site=> |lease| async { let #name = lease; #statements })
        }
    };
    let failure = match &lock.options.or_else {
        Some(or_else) => {
            quote_spanned!(site=> #krate::__private::recover::<#output>(error, #or_else))
        }
        None => quote_spanned! {site=>
            <#output as #krate::__private::CarriesError>::carry(error)
        },
    };
    quote_spanned! {site=>
        let request = { #borrow_statements #request };
        match #krate::__private::run(request, #body).await {
            ::core::result::Result::Ok(value) => value,
            ::core::result::Result::Err(error) => #failure,
        }
    }
}

/// Generates an expression of the type `Result<LockRequest, Error>`.
fn request_expression(lock: &Lock, krate: &TokenStream) -> TokenStream {
    let site = Span::mixed_site();
    let keys = lock.keys.iter().map(|key| key.render(krate));
    let templates = Vec::from_iter(lock.keys.iter().map(|key| &*key.template)).join(", ");
    let key = quote_spanned!(site=> #krate::__private::Keys(#templates, [#(#keys),*]));
    let request = match &lock.options.locker {
        Some(locker) => quote_spanned!(site=> #key.on(&(#locker))),
        None => quote_spanned!(site=> #key.on_global()),
    };
    if lock.options.settings.is_empty() {
        return request;
    }
    let settings = lock
        .options
        .settings
        .iter()
        .map(|it| setting_call(it, krate));
    quote_spanned! {site=>
        match #request {
            ::core::result::Result::Ok(it) => ::core::result::Result::Ok(it #(#settings)*),
            failed => failed,
        }
    }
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
