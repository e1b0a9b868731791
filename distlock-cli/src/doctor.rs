//! `doctor`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use distlock::__private::{Diagnostic, diagnose};
use distlock::{Error, Locker};

use crate::failure::Failure;
use crate::output;

const SAMPLES: usize = 9;
/// Above this, a lock costs more than most bodies do.
const SLOW: Duration = Duration::from_millis(20);
/// Short, because no `ttl` may be longer than the URL's `restart_grace`.
const TRIAL_TTL: Duration = Duration::from_secs(2);

pub async fn report(locker: &Locker) -> Result<ExitCode, Failure> {
    let key = format!("distlock-doctor:{}", std::process::id());
    let mut findings = vec![round_trip(locker, &key).await, trial(locker, &key).await];
    findings.extend(diagnose(locker).await?);

    let is_well = findings.iter().all(|finding| finding.remedy.is_none());
    output::table(findings.into_iter().flat_map(|finding| {
        let verdict = if finding.remedy.is_some() {
            "FIX"
        } else {
            "ok"
        };
        let seen = [verdict.to_owned(), finding.topic.to_owned(), finding.seen];
        let remedy = (finding.remedy).map(|it| [String::new(), String::new(), format!("-> {it}")]);
        [seen].into_iter().chain(remedy)
    }))?;
    Ok(if is_well {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// The median time of asking for a free key's status.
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
        remedy: (median > SLOW).then(|| remedy.to_owned()),
    }
}

async fn trial(locker: &Locker, key: &str) -> Diagnostic {
    let topic = "trial lock";
    let trial = async {
        let guard = locker.lock(key).ttl(TRIAL_TTL).await?;
        guard.fence().await?;
        guard.release().await
    };
    match trial.await {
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
