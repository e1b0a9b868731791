//! The public interface of release 0.1.0, with all cargo features on. Nothing here is run: the check
//! is that this file compiles.
//!
//! It is compiled against today's code as a module of this test, which shows that nothing has been
//! removed or changed. `releases.rs` also compiles it against each release, which shows that it
//! lists only what was released. So never edit it to follow a change of the library.

#![allow(dead_code)]

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::Pin;
use std::time::Duration;

use distlock::{
    Error, ErrorKind, Guard, Holder, Lease, LockRequest, Locker, LockerBuilder, OnLost, Status,
    distributed_lock,
};

/// Compiles only if the type is `'static` and has these bounds.
macro_rules! implements {
    ($type:ty: $($bound:tt)+) => {
        const _: fn() = || {
            fn check<T: 'static + $($bound)+>() {}
            check::<$type>();
        };
    };
}

implements!(Locker: Clone + Debug + Send + Sync + Unpin);
implements!(LockerBuilder: Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(LockRequest: Debug + Send + Sync + Unpin);
implements!(LockRequest: IntoFuture<Output = Result<Guard, Error>, IntoFuture = GuardFuture>);
implements!(Guard: Debug + Deref<Target = Lease> + Send + Sync + Unpin);
implements!(Lease: Clone + Debug + Send + Sync + Unpin);
implements!(OnLost: Copy + Debug + Default + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(Error: Clone + std::error::Error + Send + Sync + Unpin);
implements!(Error: axum_core::response::IntoResponse + actix_web::ResponseError);
implements!(tonic::Status: From<Error>);
implements!(ErrorKind: Copy + Debug + Eq + Hash + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(Status: Clone + Debug + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(Holder: Clone + Debug + Display + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);

type GuardFuture = Pin<Box<dyn Future<Output = Result<Guard, Error>> + Send>>;

const _: fn(Locker) -> Result<(), Error> = distlock::set_global;
const _: fn() -> Result<&'static Locker, Error> = distlock::global;

const _: fn(LockerBuilder, Duration) -> LockerBuilder = LockerBuilder::ttl;
const _: fn(LockerBuilder, Duration) -> LockerBuilder = LockerBuilder::wait;
const _: fn(LockerBuilder, Duration) -> LockerBuilder = LockerBuilder::request_timeout;
const _: fn(LockerBuilder, Duration) -> LockerBuilder = LockerBuilder::local_handoff;

const _: fn(LockRequest, Duration) -> LockRequest = LockRequest::ttl;
const _: fn(LockRequest, Duration) -> LockRequest = LockRequest::wait;
const _: fn(LockRequest) -> LockRequest = LockRequest::wait_forever;
const _: fn(LockRequest, Duration) -> LockRequest = LockRequest::max_hold;
const _: fn(LockRequest, Duration) -> LockRequest = LockRequest::min_hold;
const _: fn(LockRequest) -> LockRequest = LockRequest::shared;
const _: fn(LockRequest, usize) -> LockRequest = LockRequest::permits;
const _: fn(LockRequest, OnLost) -> LockRequest = LockRequest::on_lost;

const _: fn(&Lease) -> &str = Lease::key;
const _: fn(&Lease) -> bool = Lease::is_held;

const _: fn(&Error) -> ErrorKind = Error::kind;
const _: fn(&Error) -> Option<&str> = Error::key;

// A program can see the order of the variants, through `as`.
const _: () = {
    assert!(OnLost::Cancel as u8 == 0);
    assert!(OnLost::Finish as u8 == 1);
    assert!(ErrorKind::Busy as u8 == 0);
    assert!(ErrorKind::Lost as u8 == 1);
    assert!(ErrorKind::Unavailable as u8 == 2);
    assert!(ErrorKind::Config as u8 == 3);
    assert!(ErrorKind::Invalid as u8 == 4);
    assert!(ErrorKind::Unsupported as u8 == 5);
};

fn fields(status: Status, holder: Holder) {
    let _: String = status.key;
    let _: Option<Holder> = status.holder;
    let _: Option<Duration> = status.held_for;
    let _: Option<Duration> = status.time_left;
    let _: usize = status.waiters;
    let _: String = holder.host;
    let _: u32 = holder.pid;
}

fn future_of<T>(_: impl Future<Output = T>) {}

fn send_future_of<T>(_: impl Future<Output = T> + Send) {}

fn send_sync_future_of<T>(_: impl Future<Output = T> + Send + Sync) {}

/// Each argument has only the bounds that the release asks for, so a new bound fails here.
fn generic_methods<Text: AsRef<str>>(
    locker: &Locker,
    text: fn() -> Text,
    keys: impl IntoIterator<Item: AsRef<str>>,
    prefix: impl Into<String>,
) {
    let builder: LockerBuilder = Locker::builder(text());
    let _: LockerBuilder = LockerBuilder::prefix(builder, prefix);
    let _: LockRequest = Locker::lock(locker, text());
    let _: LockRequest = Locker::lock_all(locker, keys);
    future_of::<Result<Locker, Error>>(Locker::connect(text()));
    future_of::<Result<Option<Status>, Error>>(Locker::status(locker, text()));
    future_of::<Result<Vec<Status>, Error>>(Locker::list(locker, text()));
    future_of::<Result<Option<Status>, Error>>(Locker::force_release(locker, text()));
}

/// The auto traits of an `async fn` follow from its body, so they can be lost with no change to its
/// signature.
fn async_methods(locker: &Locker, builder: LockerBuilder, guard: Guard, lease: &Lease, key: &str) {
    send_future_of(Locker::connect(key));
    send_future_of(Locker::status(locker, key));
    send_future_of(Locker::list(locker, key));
    send_future_of(Locker::force_release(locker, key));
    send_sync_future_of::<()>(Locker::shutdown(locker));
    send_future_of::<Result<Locker, Error>>(LockerBuilder::connect(builder));
    send_future_of::<Result<(), Error>>(Guard::release(guard));
    send_sync_future_of::<()>(Lease::lost(lease));
    send_future_of::<Result<u64, Error>>(Lease::fence(lease));
    send_future_of::<Result<u64, Error>>(Lease::fence_key(lease, key));
}

/// The body need not be `Send` or `'static`.
fn run<F, Fut>(request: LockRequest, body: F) -> impl Future<Output = Result<Fut::Output, Error>>
where
    F: FnOnce(Lease) -> Fut,
    Fut: Future,
{
    LockRequest::run::<F, Fut>(request, body)
}

/// If the body is `Send` and `'static`, so is the call.
fn run_in_a_task<F, Fut>(request: LockRequest, body: F) -> impl Future + Send + 'static
where
    F: FnOnce(Lease) -> Fut + Send + 'static,
    Fut: Future<Output: Send> + Send + 'static,
{
    LockRequest::run(request, body)
}

// Between them, these functions use every option of the attribute.

#[distributed_lock(
    key = "a:<id>",
    ttl = "30s",
    wait = "5s",
    max_hold = "10m",
    min_hold = "50s"
)]
async fn durations(id: u64) -> Result<u64, Error> {
    Ok(id)
}

#[distributed_lock(key = ["a:<from>", "a:<to>"], wait = "forever", shared, locker = locker)]
async fn several_keys(locker: &Locker, from: &str, to: String) -> Result<(), Error> {
    Ok(())
}

#[distributed_lock(key = "a:<holder.pid>", permits = 5, lease = lease, on_lost = "finish")]
async fn with_lease(holder: &Holder) -> Result<u64, Error> {
    lease.fence().await
}

#[distributed_lock(key = "a", on_lost = "cancel", or_else = |_: Error| 0, crate = ::distlock)]
async fn with_fallback() -> u8 {
    1
}

fn locked_functions_are_send(locker: &Locker, holder: &Holder) {
    send_future_of::<Result<u64, Error>>(durations(1));
    send_future_of::<Result<(), Error>>(several_keys(locker, "", String::new()));
    send_future_of::<Result<u64, Error>>(with_lease(holder));
    send_future_of::<u8>(with_fallback());
}
