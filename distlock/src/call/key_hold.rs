//! One caller's hold on one key: its own grant, or a share in that of the body that called it.

use std::sync::{Arc, OnceLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::process::grant::{Grant, Hold, Loss};
use crate::runtime::clock::CompactInstant;
use crate::runtime::timeout::{Patience, before};
use crate::types::error::{Error, Result};
use crate::types::options::Mode;
use crate::types::status::Holder;

/// A reader inside takes one of these, and any other call takes them all.
const ROOM: u32 = 1 << 28;

pub(crate) struct Seat {
    mode: Mode,
    /// Makes the calls nested in this one exclude each other, in order of arrival.
    room: OnceLock<Arc<Semaphore>>,
    source: Source,
}

enum Source {
    Own(Hold),
    /// Keeps the outer seat alive, so a guard that escapes its caller is still a lock.
    Inside(Box<Nested>),
}

struct Nested {
    _permit: OwnedSemaphorePermit,
    outer: Arc<Seat>,
    grant: Arc<Grant>,
}

impl Seat {
    fn new(mode: Mode, source: Source) -> Arc<Self> {
        Arc::new(Self {
            mode,
            room: OnceLock::new(),
            source,
        })
    }

    pub(crate) fn own(hold: Hold, mode: Mode) -> Arc<Self> {
        Self::new(mode, Source::Own(hold))
    }

    pub(crate) fn grant(&self) -> &Arc<Grant> {
        match &self.source {
            Source::Own(hold) => &hold.grant,
            Source::Inside(nested) => &nested.grant,
        }
    }

    pub(crate) fn is_nested(&self) -> bool {
        matches!(self.source, Source::Inside(..))
    }

    /// What the `max_hold` of a seat that was just taken counts from.
    pub(crate) fn began(&self) -> CompactInstant {
        match self.source {
            Source::Own(_) => self.grant().since,
            Source::Inside(..) => self.grant().store.capabilities.clock.now(),
        }
    }

    /// Takes a seat inside this one, with no round trip.
    pub(crate) async fn enter(
        self: Arc<Self>,
        mode: Mode,
        patience: &Patience,
    ) -> Result<Arc<Self>> {
        if self.mode != Mode::Exclusive && self.mode != mode {
            return Err(Error::invalid(format!(
                "deadlock: this call asks for {} while its caller holds {}; \
                 take the exclusive lock in the outer call",
                describe(mode),
                describe(self.mode)
            )));
        }
        let room = self
            .room
            .get_or_init(|| Arc::new(Semaphore::new(ROOM as usize)));
        let share = if mode == Mode::Shared { 1 } else { ROOM };
        let entering = tokio::task::unconstrained(room.clone().acquire_many_owned(share));
        let permit = before(patience.until, Box::pin(entering)).await;
        let permit = permit.ok_or_else(|| Error::busy(Some(Holder::this_process())))?;
        let permit = permit.map_err(|_| Loss::Released.error(self.grant().key()))?;
        let nested = Nested {
            _permit: permit,
            grant: self.grant().clone(),
            outer: self,
        };
        Ok(Self::new(mode, Source::Inside(Box::new(nested))))
    }

    /// Gives the seat up, and yields the hold if nobody else sits on it.
    pub(crate) fn leave(mut self: Arc<Self>) -> Option<Hold> {
        loop {
            match Arc::into_inner(self)?.source {
                Source::Own(hold) => return Some(hold),
                Source::Inside(nested) => self = nested.outer,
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
