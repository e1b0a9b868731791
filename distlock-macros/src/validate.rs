//! Checks the options of one attribute against the function that it is on.

use proc_macro2::{Ident, Span};
use syn::ext::IdentExt;
use syn::{Error, Result, ReturnType};

use crate::function::Function;
use crate::key::Key;
use crate::options::Options;

/// One `#[distributed_lock]` attribute that has passed the checks.
pub(crate) struct Lock<'a> {
    pub(crate) options: &'a Options,
    /// There is at least one.
    pub(crate) keys: Vec<Key>,
}

impl<'a> Lock<'a> {
    /// Checks that there is a key whose placeholders all name arguments, that the lease's name is
    /// not in use, and that the function has a way to report a lock error.
    ///
    /// `span` is where a missing key is reported. `variables` are those that the signature binds,
    /// and `outer` are the attributes above this one on the same function.
    pub(crate) fn check(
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

    /// Whether a placeholder in one of the keys refers to `variable`.
    pub(crate) fn keys_use(&self, variable: &Ident) -> bool {
        self.keys.iter().any(|key| key.uses(variable))
    }
}
