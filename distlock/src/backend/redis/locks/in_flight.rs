//! An ask that arrives after its release takes the key for nobody, and must be undone too.

use std::time::{Duration, Instant};

use crate::runtime::backoff::backoff;
use crate::runtime::{exit, thread};

/// For how long an ask that was never answered is expected to turn up.
const HAUNTING: Duration = Duration::from_secs(30);
/// How long the exit of the process waits for a release that is only sent to make sure.
pub(crate) const EXIT_DELAY: Duration = Duration::from_millis(250);

/// Calls `release` with what is left of `keep`, at growing intervals, until it says that no ask
/// can follow it.
pub(crate) fn release_again<Fut>(keep: Duration, release: impl Fn(Duration) -> Fut + Send + 'static)
where
    Fut: Future<Output = bool> + Send,
{
    let began = Instant::now();
    // An ask that was on its way when the process began to exit has arrived by the first repeat.
    let mut first_repeat = exit::ExitDelay::begin(EXIT_DELAY);
    let repeat = async move {
        for pause in backoff(Duration::from_secs(2)).skip(5) {
            tokio::time::sleep(pause).await;
            let is_done = release(keep.saturating_sub(began.elapsed())).await;
            drop(first_repeat.take());
            if is_done || began.elapsed() > HAUNTING {
                break;
            }
        }
    };
    if let Ok(runtime) = thread::runtime() {
        runtime.spawn(repeat);
    }
}
