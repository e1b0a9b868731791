//! An ask that arrives after its release takes the key for nobody, and must be undone too.

use std::time::{Duration, Instant};

use crate::backend::backoff;
use crate::background;

/// For how long an ask that was never answered is expected to turn up.
const HAUNTING: Duration = Duration::from_secs(30);

/// Calls `release` with what is left of `keep`, at growing intervals, until it says that no ask
/// can follow it.
pub(super) fn release_again<Fut>(keep: Duration, release: impl Fn(Duration) -> Fut + Send + 'static)
where
    Fut: Future<Output = bool> + Send,
{
    let began = Instant::now();
    let repeat = async move {
        for pause in backoff(Duration::from_secs(2)).skip(5) {
            tokio::time::sleep(pause).await;
            if release(keep.saturating_sub(began.elapsed())).await || began.elapsed() > HAUNTING {
                break;
            }
        }
    };
    if let Ok(runtime) = background::runtime() {
        runtime.spawn(repeat);
    }
}
