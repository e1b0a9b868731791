//! Tracks the acquires of one handle that may still reach the server, and cleans up after them.
//!
//! # Why a release is repeated
//!
//! A request that got no reply has not necessarily failed. This can happen:
//!
//! 1. An acquire is written to a connection, and is delayed in the network.
//! 2. The connection times out or closes, and the caller gives up.
//! 3. The release goes out on a new connection. It finds nothing to release.
//! 4. The acquire arrives, and takes the key for a handle that nobody uses any more.
//!
//! That does not break exclusion, but it blocks everyone else until the key expires. The client
//! cannot cancel the acquire or learn when it arrives. So if an acquire is still in flight when the
//! release is sent, the late-acquire cleanup repeats the release with growing pauses, for up to 30
//! seconds. A repeat cannot harm another holder, because a release affects only its own owner
//! token, and no token is used again.
//!
//! # Invariants
//!
//! - An acquire is counted from before it is submitted until it is known to have run, or known
//!   never to run. If that is never known, it stays counted for the life of the handle.
//! - `may_have_state` is set before an acquire is counted. It is cleared only once that acquire is
//!   known to have left nothing behind.
//! - An acquire that restores a key can start while the release runs. Either it sees `released` and
//!   is not sent, or the release sees it in the count and is repeated.
//! - A handle starts at most one cleanup.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use redis::Cmd;

use super::restore::LastSeen;
use crate::backend::LockHandle;
use crate::backend::redis::connection::{Access, Connection, SendError};
use crate::backend::redis::deployment::{Deployment, Response, Route, Router, submit_commands};
use crate::backend::redis::protocol::LockOwner;
use crate::runtime::backoff::backoff;
use crate::runtime::{exit, thread};
use crate::types::error::Result;

/// How long the cleanup goes on. An acquire that arrives even later holds the key until it expires.
const CLEANUP_PERIOD: Duration = Duration::from_secs(30);

/// How long the exit of the process waits for a release that is sent only as a precaution.
pub(super) const EXIT_DELAY: Duration = Duration::from_millis(250);

/// What a handle knows about the effects of its acquires on the server.
///
/// A renewal, a release and the connection's task can use this from different threads. Every access
/// is `SeqCst`, so all of them see the flags and the count change in the same order.
pub(super) struct InFlightAcquires {
    /// The handle's identity. It holds the count of acquires in flight, because the connection must
    /// be able to lower that count after the caller has gone.
    owner: Arc<LockOwner>,
    /// Whether an acquire may have left the key or a queue entry on the server.
    may_have_state: AtomicBool,
    /// Whether the release has begun. No acquire may begin after that.
    released: AtomicBool,
    /// Whether the late-acquire cleanup has been started.
    cleanup_started: AtomicBool,
    /// The run of the server that last had the key, which tells a restart from a lost lock.
    pub(super) last_seen: LastSeen,
}

impl InFlightAcquires {
    pub(super) fn new(owner: Arc<LockOwner>) -> Self {
        Self {
            owner,
            may_have_state: AtomicBool::new(false),
            released: AtomicBool::new(false),
            cleanup_started: AtomicBool::new(false),
            last_seen: LastSeen::default(),
        }
    }

    pub(super) fn owner(&self) -> &Arc<LockOwner> {
        &self.owner
    }

    /// How many acquires may still run on the server.
    pub(super) fn count(&self) -> u32 {
        self.owner.acquires_in_flight()
    }

    /// Whether the server may have anything of this handle, now or later.
    pub(super) fn needs_release(&self) -> bool {
        self.may_have_state.load(SeqCst) || self.count() > 0
    }

    /// Assumes that the acquire which is about to be sent will succeed, so that the handle is
    /// released even if nobody reads the reply. It returns the earlier value of `may_have_state`.
    pub(super) fn begin_acquire(&self) -> bool {
        self.may_have_state.swap(true, SeqCst)
    }

    /// Corrects the assumption of `begin_acquire` after an acquire that was not granted.
    pub(super) fn set_may_have_state(&self, may_have_state: bool) {
        self.may_have_state.store(may_have_state, SeqCst);
    }

    /// Forbids further acquires. A release must call this before it reads the count.
    pub(super) fn mark_released(&self) {
        self.released.store(true, SeqCst);
    }

    pub(super) fn is_released(&self) -> bool {
        self.released.load(SeqCst)
    }

    /// Whether a release that did not find the key can still count as a success. That is so if an
    /// earlier copy of it or the cleanup may have freed the key, or if a restart has lost it.
    pub(super) fn explains_missing_key(&self, release: &Response) -> bool {
        release.was_repeated
            || self.owner.cleanup_was_sent.load(SeqCst)
            || self.last_seen.is_before_restart(&release.connection)
    }

    /// Starts the late-acquire cleanup if an acquire could arrive after the release that is about
    /// to be sent. `known_ahead` is the number of acquires that are certain to run before that
    /// release.
    ///
    /// `make_release` is called only if the cleanup starts. It returns the function that sends one
    /// repeat, which is given what is left of `keep`.
    pub(super) fn start_cleanup_if_needed<Release, Fut, T>(
        &self,
        known_ahead: u32,
        keep: Duration,
        make_release: impl FnOnce() -> Release,
    ) where
        Release: Fn(Duration) -> Fut + Send + 'static,
        Fut: Future<Output = Result<T>> + Send,
    {
        if self.count() <= known_ahead || self.cleanup_started.swap(true, SeqCst) {
            return;
        }
        let (owner, release) = (self.owner.clone(), make_release());
        let began = Instant::now();
        // An exiting process waits for the first repeat only. An acquire that was merely on its
        // way when the exit began has arrived by then.
        let mut exit_delay = exit::ExitDelay::begin(EXIT_DELAY);
        let cleanup = async move {
            // The shortest pauses are skipped, to give the acquire time to arrive.
            for pause in backoff(Duration::from_secs(2)).skip(5) {
                tokio::time::sleep(pause).await;
                // The count is read before the release is sent. An acquire that finishes after this
                // point may have run after the release.
                let is_last = owner.acquires_in_flight() == 0;
                owner.cleanup_was_sent.store(true, SeqCst);
                let was_sent = release(keep.saturating_sub(began.elapsed())).await.is_ok();
                drop(exit_delay.take());
                if (was_sent && is_last) || began.elapsed() > CLEANUP_PERIOD {
                    break;
                }
            }
        };
        if let Ok(runtime) = thread::runtime() {
            runtime.spawn(cleanup);
        }
    }
}

/// The requests of the handles that send plain commands. The native handle sends an `Op` instead,
/// which counts itself.
impl InFlightAcquires {
    /// Sends commands that may acquire the key, and counts each try while it may still run. A try
    /// whose future is dropped stays counted.
    pub(super) async fn send_acquire(
        &self,
        router: &Router,
        route: Route,
        commands: impl Fn(&Connection) -> Vec<Cmd>,
    ) -> Result<Response> {
        let send_once = |connection: Arc<Connection>, flags| {
            let commands = commands(&connection);
            async move {
                self.owner.acquire_started();
                let result = submit_commands(&connection, flags, commands).await;
                let has_finished = match &result {
                    Ok(reply) => !connection.may_still_run(reply),
                    Err(error) => matches!(error, SendError::NotSent(_) | SendError::Withheld(_)),
                };
                if has_finished {
                    self.owner.acquire_finished();
                }
                result
            }
        };
        router.send_with_retry(route, send_once).await
    }

    /// Releases `handle` with `send`, after it has forbidden further acquires. If one is still in
    /// flight, the late-acquire cleanup keeps `handle` alive, and calls `send` for each repeat.
    pub(super) async fn release<Handle, Fut>(
        &self,
        deployment: &Deployment,
        handle: &Arc<Handle>,
        keep: Duration,
        send: fn(Arc<Handle>, Duration) -> Fut,
    ) -> Result<bool>
    where
        Handle: LockHandle + 'static,
        Fut: Future<Output = Result<bool>> + Send + 'static,
    {
        if deployment.must_renew_before_release(keep) {
            handle.renew(keep).await?;
        }
        self.mark_released();
        self.start_cleanup_if_needed(0, keep, || {
            let handle = handle.clone();
            move |keep| send(handle.clone(), keep)
        });
        send(handle.clone(), keep).await
    }

    /// Runs a renewal or a fence, whose `request` replies with zero if the key is not ours. If a
    /// restart has lost the key, this restores it with the commands `acquire`, and tries again.
    pub(super) async fn send_as_holder<Request>(
        &self,
        router: &Router,
        request: impl Fn() -> Request,
        acquire: impl Fn(&Connection) -> Vec<Cmd>,
    ) -> Result<Response>
    where
        Request: Future<Output = Result<Response>>,
    {
        let restore = || self.send_restore(router, acquire);
        let response = self.last_seen.send_or_restore(request, restore).await?;
        self.last_seen.record_if_ours(&response);
        Ok(response)
    }

    /// Sends the acquire that restores a held key, unless the release has begun.
    async fn send_restore(
        &self,
        router: &Router,
        acquire: impl Fn(&Connection) -> Vec<Cmd>,
    ) -> Result<()> {
        // This raises the count and then reads `released`, and a release sets `released` and then
        // reads the count. So at least one of the two sees the other. The extra count also covers
        // the gaps between tries.
        self.owner.acquire_started();
        let route = Route::new(self.owner.slot(), Access::Restore);
        let result = match self.is_released() {
            true => Ok(()),
            false => self.send_acquire(router, route, acquire).await.map(drop),
        };
        self.owner.acquire_finished();
        result
    }
}
