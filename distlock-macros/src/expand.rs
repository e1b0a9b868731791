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
//! A blocking function has no `async` and no `.await` in that outline.
//!
//! Generated variables have mixed-site spans, so the user's code cannot refer to them and lints do
//! not report them.

use proc_macro2::{Group, Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Result, ReturnType, Type};

use crate::body::Body;
use crate::captures::{self, Captures, Use};
use crate::function::Function;
use crate::options::Options;
use crate::validate::Lock;
use crate::{detach, fallback, mentions, request};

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
    for attribute in attributes {
        locks.push(Lock::check(attribute, function, &body, &variables, &locks)?);
    }

    let usage = |variable: &Ident| usage(&locks, variable);
    let first = &attributes[0].0;
    let is_detached = first.find("detach").is_some();
    let output = function.output(matches!(body, Body::Returned { .. }));
    let (captures, mut statements) = match &body {
        Body::AsyncFn(block) | Body::Blocking(block) => {
            let captures = Captures::of_whole_body(function, &usage, is_detached);
            let statements = as_function_body(block, &captures, function, &output, first);
            (captures, statements)
        }
        Body::Returned { block, .. } => {
            let (captures, block) =
                Captures::of_returned_block(block.clone(), &variables, moved_patterns, &usage);
            (captures, block.stream())
        }
    };
    let locked = Locked {
        captures,
        function,
        output,
        is_blocking: matches!(body, Body::Blocking(_)),
    };
    for lock in locks.iter().rev() {
        statements = locked.wrap(lock, &statements);
    }
    if is_detached {
        let checks = detach::type_checks(function, &usage, &first.krate());
        statements = quote!(#checks #statements);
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

/// Generates statements for an `async` block or a closure, in which `block` behaves as it did in the
/// function, with the same return type and the same drop order.
fn as_function_body(
    block: &Group,
    captures: &Captures,
    function: &Function,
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
    let allow =
        (function.never_returns()).then(|| quote!(#[allow(clippy::diverging_sub_expression)]));
    // The `if false` branch never runs. It tells the compiler the return type, which `?` and
    // coercions need, and it makes the block capture all of `self` and not just some fields.
    //
    // The user's block is a match arm, so that its temporaries drop before the arguments in every
    // edition, and so that its braces are not linted as unused.
    quote_spanned! {Span::mixed_site()=>
        #allow
        if false {
            #(let _whole = #receiver;)*
            return #krate::__private::stand_in::<#output>();
        }
        #declarations
        match () { () => #block }
    }
}

/// The code that one or more locks go around.
struct Locked<'a> {
    captures: Captures,
    function: &'a Function,
    /// The type of the code's value.
    output: Type,
    is_blocking: bool,
}

impl Locked<'_> {
    /// Generates code that runs `statements` under `lock`, and turns a lock error into a return value.
    fn wrap(&self, lock: &Lock, statements: &TokenStream) -> TokenStream {
        let (site, krate) = (Span::mixed_site(), lock.options.krate());
        let request = request::expression(lock, &krate);
        let borrow_statements = self.captures.borrow_statements(&|variable| {
            lock.keys_use(variable) || mentions::any(lock.options.request_expressions(), variable)
        });
        let body = self.closure(lock.options, statements);
        let outcome = match (self.is_blocking, lock.options.find("detach")) {
            (true, _) => quote_spanned!(site=> #krate::__private::run_blocking(request, #body)),
            (_, None) => quote_spanned!(site=> #krate::__private::run(request, #body).await),
            _ => quote_spanned!(site=> #krate::__private::run_detached(request, #body).await),
        };
        let value = self.return_value(lock, &outcome);
        quote_spanned! {site=>
            let request = { #borrow_statements #request };
            #value
        }
    }

    /// Generates the closure that takes the lease and runs `statements`.
    fn closure(&self, options: &Options, statements: &TokenStream) -> TokenStream {
        let site = Span::mixed_site();
        let capture = (!self.captures.borrows_arguments).then(|| quote_spanned!(site=> move));
        let keywords = (!self.is_blocking).then(|| quote_spanned!(site=> async #capture));
        let body = match (&options.lease, &capture) {
            (None, _) => quote_spanned!(site=> #capture |_| #keywords { #statements }),
            (Some(name), Some(_)) => quote_spanned!(site=> move |#name| #keywords { #statements }),
            (Some(name), None) => {
                quote_spanned!(site=> |lease| #keywords { let #name = lease; #statements })
            }
        };
        let Some(option) = options.find("release_on_err") else {
            return body;
        };
        let (site, krate) = (site.located_at(option), options.krate());
        let run = match self.is_blocking {
            true => quote_spanned!(site=> release_on_err_blocking),
            false => quote_spanned!(site=> release_on_err),
        };
        let has_failed = quote_spanned!(site=> |output| #krate::__private::has_failed(output));
        quote_spanned!(site=> #capture |lease| #krate::__private::#run(lease, #body, #has_failed))
    }

    /// Generates code that gives the body's value from `outcome`, or the value that reports its error.
    fn return_value(&self, lock: &Lock, outcome: &TokenStream) -> TokenStream {
        let (site, krate, output) = (Span::mixed_site(), lock.options.krate(), &self.output);
        let or_else = lock.options.or_else.as_ref().map(|or_else| {
            let label = lock.label();
            quote_spanned!(site=> (error, #label, #or_else))
        });
        let finish = |outcome: &TokenStream, failure: TokenStream| {
            quote_spanned! {site=>
                match #outcome {
                    ::core::result::Result::Ok(value) => value,
                    ::core::result::Result::Err(error) => #failure,
                }
            }
        };
        // A body that never returns has no type to check.
        let returned = match &self.function.signature.output {
            ReturnType::Type(_, it) if self.is_blocking && !self.function.never_returns() => it,
            _ => {
                let failure = match or_else {
                    Some(call) => {
                        quote_spanned!(site=> #krate::__private::recover::<#output> #call)
                    }
                    None => quote_spanned! {site=>
                        <#output as #krate::__private::CarriesError>::carry(error)
                    },
                };
                return finish(outcome, failure);
            }
        };
        // These methods do not compile if the function returns a future.
        let location = site.located_at(returned.span());
        let failure = match or_else {
            Some(call) => quote_spanned!(location=> kind.recover::<#output> #call),
            None => quote_spanned!(location=> kind.carry::<#output>(error)),
        };
        let value = finish(&quote_spanned!(site=> outcome), failure);
        quote_spanned! {site=>
            let outcome = #outcome;
            let kind = #krate::__private::Returned::of(&outcome).kind();
            #value
        }
    }
}
