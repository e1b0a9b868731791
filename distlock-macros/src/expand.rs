//! Puts the locked function together. In outline, its body becomes:
//!
//! ```text
//! let request = locker.lock(KEY).ttl(..);
//! match run(request, move |lease| async move { let argument = argument; BODY }).await {
//!     Ok(value) => value,
//!     Err(error) => or_else(error),
//! }
//! ```
//!
//! Generated names have mixed-site spans: the user's code cannot see them, and lints pass them by.

use proc_macro2::{Group, Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::{Error, Result, ReturnType, Type};

use crate::body::Body;
use crate::captures::{self, Arguments, Use};
use crate::function::Function;
use crate::key::Key;
use crate::options::{Options, Setting, Value};
use crate::{fallback, mentions};

/// One attribute, checked against the function.
struct Lock<'a> {
    options: &'a Options,
    keys: Vec<Key>,
}

pub(crate) fn attribute(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut function: Function = match syn::parse2(item.clone()) {
        Ok(function) => function,
        Err(error) => {
            let error = error.into_compile_error();
            return quote!(#error #item);
        }
    };
    // Left to expand one by one, stacked attributes would take the bottom lock first.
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
        .and_then(|()| locked(&mut function, &attributes))
        .unwrap_or_else(|error| {
            fallback::unlocked(
                error,
                &function,
                attributes.iter().map(|(options, _)| options),
            )
        })
}

fn locked(function: &mut Function, attributes: &[(Options, Span)]) -> Result<TokenStream> {
    let body = Body::find(function)?;
    let displaced = captures::displaced(function, &body);
    let variables = captures::variables(function, &displaced);
    let mut locks = Vec::new();
    for (options, span) in attributes {
        locks.push(Lock::check(options, *span, function, &variables, &locks)?);
    }

    let usage = |variable: &Ident| usage(&locks, variable);
    let output = function.output();
    let (arguments, mut statements) = match &body {
        Body::AsyncFn(block) => {
            let arguments = Arguments::of_async_fn(function, &usage);
            let statements = as_function_body(block, &arguments, &output, &attributes[0].0);
            (arguments, statements)
        }
        Body::Returned { block, .. } => {
            let (arguments, block) =
                Arguments::of_returned_block(block.clone(), &variables, displaced, &usage);
            (arguments, block.stream())
        }
    };
    for lock in locks.iter().rev() {
        statements = lock.around(&statements, &arguments, &output);
    }
    Ok(function.with_body(&body.replace(statements)))
}

fn usage(locks: &[Lock], variable: &Ident) -> Use {
    let options = || locks.iter().map(|lock| lock.options);
    if mentions::any(options().flat_map(|it| &it.or_else), variable) {
        Use::Recovery
    } else if mentions::any(options().flat_map(Options::request_expressions), variable) {
        Use::Request
    } else if locks.iter().any(|lock| lock.keys_use(variable)) {
        Use::Key
    } else {
        Use::None
    }
}

/// Statements that make an `async` block treat `block` as the `async fn` did.
fn as_function_body(
    block: &Group,
    arguments: &Arguments,
    output: &Type,
    options: &Options,
) -> TokenStream {
    let krate = options.krate();
    let Arguments {
        declarations,
        owned_receiver,
        ..
    } = arguments;
    let receiver = owned_receiver.iter();
    // The branch that never runs declares the return type, for `?` and coercions, and captures
    // all of `self`. As a match arm, the block drops its temporaries before the arguments in
    // every edition, and its braces are not linted as unused.
    quote_spanned! {Span::mixed_site()=>
        if false {
            #(let _whole = #receiver;)*
            return #krate::__private::stand_in::<#output>();
        }
        #declarations
        match () { () => #block }
    }
}

impl<'a> Lock<'a> {
    fn check(
        options: &'a Options,
        span: Span,
        function: &Function,
        variables: &[Ident],
        outer: &[Self],
    ) -> Result<Self> {
        if options.keys.is_empty() {
            return Err(Error::new(
                span,
                "the lock needs a key; add one such as `key = \"order:<id>\"`",
            ));
        }
        let keys = options
            .keys
            .iter()
            .map(|template| Key::resolve(template, variables));
        let keys = keys.collect::<Result<_>>()?;
        if let Some(lease) = &options.lease {
            let leases = outer.iter().flat_map(|lock| &lock.options.lease);
            if variables
                .iter()
                .chain(leases)
                .any(|name| name.unraw() == lease.unraw())
            {
                let message = format!("`{lease}` is already in use; give the lease another name");
                return Err(Error::new(lease.span(), message));
            }
        }
        if options.or_else.is_none() && matches!(function.signature.output, ReturnType::Default) {
            return Err(Error::new(
                function.signature.ident.span(),
                "this function returns nothing, so it cannot report a lock error; return a \
                 `Result`, or handle the error with `or_else = |error| ..`",
            ));
        }
        Ok(Self { options, keys })
    }

    fn keys_use(&self, variable: &Ident) -> bool {
        self.keys.iter().any(|key| key.uses(variable))
    }

    /// Statements that run `statements` under this lock.
    fn around(
        &self,
        statements: &TokenStream,
        arguments: &Arguments,
        output: &Type,
    ) -> TokenStream {
        let krate = self.options.krate();
        let request = self.request(&krate);
        let views = arguments.views(&|variable| {
            self.keys_use(variable) || mentions::any(self.options.request_expressions(), variable)
        });
        let site = Span::mixed_site();

        let body = match (&self.options.lease, arguments.lends) {
            (None, false) => quote_spanned!(site=> move |_| async move { #statements }),
            (None, true) => quote_spanned!(site=> |_| async { #statements }),
            (Some(name), false) => quote_spanned!(site=> move |#name| async move { #statements }),
            (Some(name), true) => {
                quote_spanned!(site=> |lease| async { let #name = lease; #statements })
            }
        };
        let failure = match &self.options.or_else {
            Some(or_else) => {
                quote_spanned!(site=> #krate::__private::recover::<#output>(error, #or_else))
            }
            None => quote_spanned! {site=>
                <#output as #krate::__private::CarriesError>::carry(error)
            },
        };
        quote_spanned! {site=>
            let request = { #views #request };
            match #krate::__private::run(request, #body).await {
                ::core::result::Result::Ok(value) => value,
                ::core::result::Result::Err(error) => #failure,
            }
        }
    }

    /// An expression of the type `Result<LockRequest, Error>`.
    fn request(&self, krate: &TokenStream) -> TokenStream {
        let site = Span::mixed_site();
        let keys = self.keys.iter().map(|key| key.render(krate));
        let templates = Vec::from_iter(self.keys.iter().map(|key| &*key.template)).join(", ");
        let key = quote_spanned!(site=> #krate::__private::Keys(#templates, [#(#keys),*]));
        let request = match &self.options.locker {
            Some(locker) => quote_spanned!(site=> #key.on(&(#locker))),
            None => quote_spanned!(site=> #key.on_global()),
        };
        if self.options.settings.is_empty() {
            return request;
        }
        let settings = self.options.settings.iter().map(|it| setting(it, krate));
        quote_spanned! {site=>
            match #request {
                ::core::result::Result::Ok(it) => ::core::result::Result::Ok(it #(#settings)*),
                failed => failed,
            }
        }
    }
}

fn setting(Setting { method, value }: &Setting, krate: &TokenStream) -> TokenStream {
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
