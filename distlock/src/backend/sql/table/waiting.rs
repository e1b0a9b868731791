//! How often a waiter polls the table, and for how long it keeps its place in the queue.
//!
//! The database cannot notify a waiter without a session. So a waiter polls, and does so most often when
//! it is near the head of a queue that has just moved. None of this affects who holds a key.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::state::{Micros, State};

/// A place lasts for this long, and a little longer for each waiter ahead of it. Without that addition,
/// the refreshes of a long queue would keep its row busy.
const MIN_PLACE: Duration = Duration::from_secs(2);
const PLACE_PER_WAITER: Duration = Duration::from_millis(100);
const MAX_PLACE: Duration = Duration::from_secs(30);

const MIN_PAUSE: Duration = Duration::from_millis(1);
/// The longest pause of the first waiter, and that of any waiter.
const MAX_PAUSE_AT_HEAD: Duration = Duration::from_millis(25);
const MAX_PAUSE: Duration = Duration::from_millis(250);

/// A `Locker` that waits for many keys pauses for this long for each of them, up to [`MAX_PAUSE`].
const PAUSE_PER_KEY: Duration = Duration::from_micros(50);

pub(super) struct Waiting {
    /// Its count is the number of this `Locker`'s handles that wait, plus one.
    all_waiting: Arc<()>,
    /// When half of the place's time is over.
    refresh_at: Instant,
    /// When this waiter first joined the queue, on the database's clock.
    arrived: Micros,
    /// The numbers of holders and of waiters ahead at the last try, and when they last changed.
    ahead: (usize, usize),
    moved_at: Instant,
}

impl Waiting {
    pub(super) fn new(all_waiting: &Arc<()>) -> Box<Self> {
        let now = Instant::now();
        Box::new(Self {
            all_waiting: all_waiting.clone(),
            refresh_at: now,
            arrived: 0,
            ahead: (0, 0),
            moved_at: now,
        })
    }

    /// The duration of the place that the next acquire asks for, and its time of arrival.
    pub(super) fn place_to_request(waiting: Option<&Self>) -> (Duration, Micros) {
        let (position, arrived) = waiting.map_or((0, 0), |it| (it.ahead.1, it.arrived));
        let place = MIN_PLACE + times(PLACE_PER_WAITER, position);
        (place.min(MAX_PLACE), arrived)
    }

    /// Whether the place needs no refresh yet.
    pub(super) fn has_place(&self) -> bool {
        Instant::now() < self.refresh_at
    }

    pub(super) fn on_place_refreshed(&mut self, sent: Instant, place: Duration) {
        self.refresh_at = self.refresh_at.max(sent + place / 2);
    }

    /// The pause after a try that found `state`.
    pub(super) fn next_pause(&mut self, state: &State, token: &str) -> Duration {
        let own = state.position(token);
        if let Some((_, entry)) = own.and_then(|position| state.waiters.get(position)) {
            self.arrived = entry.since;
        }
        let position = own.unwrap_or(state.waiters.len());
        let ahead = (state.holders.len(), position);
        if std::mem::replace(&mut self.ahead, ahead) != ahead {
            self.moved_at = Instant::now();
        }
        let at_head = (self.moved_at.elapsed() / 8).clamp(MIN_PAUSE, MAX_PAUSE_AT_HEAD);
        let for_all_keys = times(PAUSE_PER_KEY, Arc::strong_count(&self.all_waiting));
        (times(at_head, position + 1).max(for_all_keys)).min(MAX_PAUSE)
    }
}

fn times(duration: Duration, count: usize) -> Duration {
    duration.saturating_mul(count.try_into().unwrap_or(u32::MAX))
}
