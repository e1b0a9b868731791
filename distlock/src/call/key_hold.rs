//! One call's hold on one key, which is either direct or re-entered.
//!
//! A direct hold owns the grant. A call that is nested in a locked body re-enters that body's hold
//! instead, and makes no request to the store.
//!
//! # Invariants
//!
//! - Calls that re-enter the same hold still exclude each other, as the two branches of a `join!`
//!   must. A semaphore in the outer hold admits them in order of arrival.
//! - A re-entered hold keeps its outer hold alive. So the key is released only when the last of
//!   them has gone, even if a nested guard outlives the call around it.

use std::sync::{Arc, OnceLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::process::{Grant, Loss, OwnedGrant, WaitDeadline};
use crate::runtime::clock::CompactInstant;
use crate::runtime::timeout::timeout_at;
use crate::types::error::{Error, Result};
use crate::types::options::Mode;
use crate::types::status::Holder;

/// The size of the semaphore for nested calls. A reader takes one permit, and any other call all.
const ALL_PERMITS: u32 = 1 << 28;

pub(super) struct KeyHold {
    mode: Mode,
    /// Admits the calls that re-enter this hold. It is created by the first of them.
    nested: OnceLock<Arc<Semaphore>>,
    source: Source,
}

enum Source {
    Direct(OwnedGrant),
    Reentered(Box<Reentered>),
}

struct Reentered {
    /// Is taken from the semaphore of `outer`, and keeps other nested calls out until it is dropped.
    _permit: OwnedSemaphorePermit,
    outer: Arc<KeyHold>,
    grant: Arc<Grant>,
}

impl KeyHold {
    fn new(mode: Mode, source: Source) -> Arc<Self> {
        Arc::new(Self {
            mode,
            nested: OnceLock::new(),
            source,
        })
    }

    pub(super) fn direct(grant: OwnedGrant, mode: Mode) -> Arc<Self> {
        Self::new(mode, Source::Direct(grant))
    }

    pub(super) fn grant(&self) -> &Arc<Grant> {
        match &self.source {
            Source::Direct(owned) => &owned.grant,
            Source::Reentered(reentered) => &reentered.grant,
        }
    }

    pub(super) fn is_reentered(&self) -> bool {
        matches!(self.source, Source::Reentered(..))
    }

    /// The time from which `max_hold` counts. It is only right for a hold that was just acquired.
    pub(super) fn acquired_at(&self) -> CompactInstant {
        match self.source {
            Source::Direct(_) => self.grant().requested_at,
            Source::Reentered(..) => self.grant().locker.now(),
        }
    }

    /// Makes a hold for a nested call, after waiting for other nested calls that conflict with it.
    pub(super) async fn reenter(
        self: Arc<Self>,
        mode: Mode,
        deadline: &WaitDeadline,
    ) -> Result<Arc<Self>> {
        if self.mode != Mode::Exclusive && self.mode != mode {
            return Err(Error::invalid(format!(
                "deadlock: this call asks for {} while its caller holds {}; \
                 take the exclusive lock in the outer call",
                describe(mode),
                describe(self.mode)
            )));
        }
        let nested = (self.nested).get_or_init(|| Arc::new(Semaphore::new(ALL_PERMITS as usize)));
        let permits = if mode == Mode::Shared { 1 } else { ALL_PERMITS };
        // Without `unconstrained`, a task that has used up tokio's budget would see free permits as
        // pending, and a call with no wait would fail.
        let acquiring = tokio::task::unconstrained(nested.clone().acquire_many_owned(permits));
        let permit = timeout_at(deadline.wait_until, Box::pin(acquiring)).await;
        let permit = permit.ok_or_else(|| {
            Error::busy(Some(Holder::this_process())).with_note(
                "this process holds it through another call or Guard in the same locked body, \
                 and only a call inside that call's body re-enters it",
            )
        })?;
        let permit = permit.map_err(|_| Loss::Released.error(self.grant().key()))?;
        let reentered = Reentered {
            _permit: permit,
            grant: self.grant().clone(),
            outer: self,
        };
        Ok(Self::new(mode, Source::Reentered(Box::new(reentered))))
    }

    /// Gives up this hold. It returns the grant if no other hold uses that any more.
    pub(super) fn into_last_grant(mut self: Arc<Self>) -> Option<OwnedGrant> {
        loop {
            match Arc::into_inner(self)?.source {
                Source::Direct(owned) => return Some(owned),
                Source::Reentered(reentered) => self = reentered.outer,
            }
        }
    }
}

fn describe(mode: Mode) -> String {
    match mode {
        Mode::Exclusive => "the exclusive lock".to_owned(),
        Mode::Shared => "the shared lock".to_owned(),
        Mode::Permits(permits) => format!("one of {permits} permits"),
    }
}
