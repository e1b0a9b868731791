//! `distlock doctor`: times a round trip, tries a lock, and prints the store's own diagnostics.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use distlock::__private::{Diagnostic, diagnose};
use distlock::{Error, Locker};

use crate::failure::Failure;
use crate::output;

/// How many round trips are timed.
const SAMPLES: usize = 9;

/// With a longer round trip, locking takes more time than most of the work that it protects.
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(20);

/// The trial lock's `ttl`. It is short because a `ttl` may not exceed the URL's `restart_grace`.
const TRIAL_TTL: Duration = Duration::from_secs(2);

/// Examines a store that has accepted a connection.
pub async fn report(locker: &Locker) -> Result<ExitCode, Failure> {
    let key = format!("distlock-doctor:{}", std::process::id());
    let mut diagnostics = vec![
        round_trip(locker, &key).await,
        trial_lock(locker, &key).await,
    ];
    diagnostics.extend(diagnose(locker).await?);
    print(diagnostics)
}

/// Examines a store to which connecting has failed with `refusal`, such as a replica or a pooler. If the
/// store shows no problem of its own, or cannot be reached at all, this fails with `refusal`.
pub async fn report_refusal(url: &str, refusal: Error) -> Result<ExitCode, Failure> {
    let found = diagnose(&Locker::builder(url).connect_lazy()?).await;
    let mut diagnostics = found.unwrap_or_default();
    if diagnostics.iter().all(|it| it.remedy.is_none()) {
        return Err(refusal.into());
    }
    diagnostics.insert(0, failed("connection", &refusal));
    print(diagnostics)
}

/// Prints a row for each check, and a remedy under each problem. Any problem gives the exit code 1.
fn print(diagnostics: Vec<Diagnostic>) -> Result<ExitCode, Failure> {
    let is_healthy = diagnostics
        .iter()
        .all(|diagnostic| diagnostic.remedy.is_none());
    output::print_table(diagnostics.into_iter().flat_map(|diagnostic| {
        let verdict = if diagnostic.remedy.is_some() {
            "FIX"
        } else {
            "ok"
        };
        let seen = [
            verdict.to_owned(),
            diagnostic.topic.to_owned(),
            diagnostic.seen,
        ];
        let remedy =
            (diagnostic.remedy).map(|it| [String::new(), String::new(), format!("-> {it}")]);
        [seen].into_iter().chain(remedy)
    }))?;
    Ok(if is_healthy {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Measures the median time of a request for the status of a free key.
async fn round_trip(locker: &Locker, key: &str) -> Diagnostic {
    let topic = "round trip";
    let mut times = Vec::new();
    for _ in 0..SAMPLES {
        let sent = Instant::now();
        if let Err(error) = locker.status(key).await {
            return failed(topic, &error);
        }
        times.push(sent.elapsed());
    }
    times.sort_unstable();
    let median = times[SAMPLES / 2];
    let remedy = "each lock pays this twice; move closer to the store, and keep ttl far above it";
    Diagnostic {
        topic,
        seen: format!("{median:.2?}"),
        remedy: (median > SLOW_ROUND_TRIP).then(|| remedy.to_owned()),
    }
}

/// Acquires `key`, gets a fence for it and releases it.
async fn trial_lock(locker: &Locker, key: &str) -> Diagnostic {
    let topic = "trial lock";
    let trial_lock = async {
        let guard = locker.lock(key).ttl(TRIAL_TTL).await?;
        guard.fence().await?;
        guard.release().await
    };
    match trial_lock.await {
        Ok(()) => Diagnostic {
            topic,
            seen: "taken, fenced and released".to_owned(),
            remedy: None,
        },
        Err(error) => failed(topic, &error),
    }
}

fn failed(topic: &'static str, error: &Error) -> Diagnostic {
    Diagnostic {
        topic,
        seen: error.to_string(),
        remedy: Some("locks fail until this is put right".to_owned()),
    }
}
