//! Checks the options of one attribute against the function that it is on.

use proc_macro2::{Ident, Span};
use syn::ext::IdentExt;
use syn::{Error, Result, ReturnType};

use crate::body::Body;
use crate::function::Function;
use crate::key::Key;
use crate::options::Options;
use crate::{detach, mentions};

/// One `#[distributed_lock]` attribute that has passed the checks.
pub(crate) struct Lock<'a> {
    pub(crate) options: &'a Options,
    /// There is at least one.
    pub(crate) keys: Vec<Key>,
}

impl<'a> Lock<'a> {
    /// Checks that there is a key whose placeholders are all defined, that the options suit each other
    /// and the function, and that the function has a way to report a lock error.
    ///
    /// `span` is where a missing key is reported. `variables` are those that the signature binds,
    /// and `outer` are the attributes above this one on the same function.
    pub(crate) fn check(
        (options, span): &'a (Options, Span),
        function: &Function,
        body: &Body,
        variables: &[Ident],
        outer: &[Self],
    ) -> Result<Self> {
        if options.keys.is_empty() {
            let message = "the lock needs a key; add one such as `key = \"order:<id>\"`";
            return Err(Error::new(*span, message));
        }
        let defined = options.definitions().map(|it| &it.name);
        let names: Vec<_> = variables.iter().chain(defined).cloned().collect();
        let keys = options.keys.iter().map(|it| Key::resolve(it, &names));
        let keys = keys.collect::<Result<_>>()?;
        let lock = Self { options, keys };
        lock.check_definitions()?;
        lock.check_lease(variables, outer)?;
        if matches!(body, Body::Blocking(_)) {
            check_blocking(options)?;
        }
        if let Some(span) = options.find("detach") {
            if !outer.is_empty() {
                let message = "the locks above this one would be released while the body still \
                               runs; put `detach` on the first `#[distributed_lock]`";
                return Err(Error::new(span, message));
            }
            detach::reject_borrowed_arguments(function)?;
        }
        if let (Some(span), None) = (options.find("release_on_err"), options.find("min_hold")) {
            let message = "without `min_hold` the key is always released at once; add one such as \
                           `min_hold = \"50s\"`, or remove `release_on_err`";
            return Err(Error::new(span, message));
        }
        if options.or_else.is_none() && matches!(function.signature.output, ReturnType::Default) {
            return Err(Error::new(
                function.signature.ident.span(),
                "this function returns nothing, so it cannot report a lock error; return a \
                 `Result`, or handle the error with `or_else = |error| ..`",
            ));
        }
        Ok(lock)
    }

    /// Whether a placeholder in one of the keys refers to `variable`.
    pub(crate) fn keys_use(&self, variable: &Ident) -> bool {
        self.keys.iter().any(|key| key.uses(variable))
    }

    /// The attribute's templates as one text, which labels its metrics and traces.
    pub(crate) fn label(&self) -> String {
        Vec::from_iter(self.keys.iter().map(|key| &*key.template)).join(", ")
    }

    /// Each name of `with` and `each` must be new and must be used. A template may use one of `each`.
    fn check_definitions(&self) -> Result<()> {
        let definitions: Vec<_> = self.options.definitions().collect();
        for (index, definition) in definitions.iter().enumerate() {
            let (name, later) = (&definition.name, &definitions[index + 1..]);
            if let Some(again) = later.iter().find(|it| it.name.unraw() == name.unraw()) {
                let message = format!("`{name}` is defined twice; give one another name");
                return Err(Error::new(again.name.span(), message));
            }
            let is_with = index < self.options.with.len();
            let feeds_another = is_with && mentions::any(later.iter().map(|it| &it.value), name);
            if !self.keys_use(name) && !feeds_another {
                let message =
                    format!("no key uses `{name}`; write `<{name}>` in one, or remove it");
                return Err(Error::new(name.span(), message));
            }
        }
        for key in &self.keys {
            let mut used = self.options.each.iter().filter(|it| key.uses(&it.name));
            if let (Some(first), Some(second)) = (used.next(), used.next()) {
                let (first, second) = (&first.name, &second.name);
                let message = format!(
                    "this key uses both `{first}` and `{second}` from `each`; iterate over pairs, and \
                     write `<pair.0>` and `<pair.1>`"
                );
                return Err(Error::new(key.span, message));
            }
        }
        Ok(())
    }

    fn check_lease(&self, variables: &[Ident], outer: &[Self]) -> Result<()> {
        let Some(lease) = &self.options.lease else {
            return Ok(());
        };
        let leases = outer.iter().flat_map(|lock| &lock.options.lease);
        if (variables.iter().chain(leases)).any(|name| name.unraw() == lease.unraw()) {
            let message = format!("`{lease}` is already in use; give the lease another name");
            return Err(Error::new(lease.span(), message));
        }
        Ok(())
    }
}

fn check_blocking(options: &Options) -> Result<()> {
    if let Some(span) = options.find("detach") {
        let message =
            "a blocking body always runs to its end; remove `detach`, or write `async fn`";
        return Err(Error::new(span, message));
    }
    if let Some(span) = options.find("on_lost").filter(|_| options.asks_to_cancel()) {
        let message = "nothing can cancel a blocking body; remove `on_lost`, and check \
                       `lease.is_held()` in the body";
        return Err(Error::new(span, message));
    }
    Ok(())
}
