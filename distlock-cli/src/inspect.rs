//! `distlock status`, `distlock list` and `distlock release`.

use std::process::ExitCode;
use std::time::Duration;

use distlock::{Holder, Locker, Status};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::output;

pub async fn status(locker: &Locker, key: &str, as_json: bool) -> Result<ExitCode, Failure> {
    match (locker.status(key).await?, as_json) {
        (status, true) => output::print_json(&status.as_ref().map_or(Value::Null, to_json))?,
        (Some(status), false) => print_table(&[status])?,
        (None, false) => output::print(&format!("{key:?} is free"))?,
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn list(locker: &Locker, prefix: &str, as_json: bool) -> Result<ExitCode, Failure> {
    let held = locker.list(prefix).await?;
    match as_json {
        true => output::print_json(&held.iter().map(to_json).collect())?,
        false => print_table(&held)?,
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn force_release(locker: &Locker, key: &str) -> Result<ExitCode, Failure> {
    output::print(&match locker.force_release(key).await? {
        Some(status) => format!("evicted {} from {key:?}", output::format_holder(&status)),
        None => format!("{key:?} was free"),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn to_json(status: &Status) -> Value {
    let millis = |time: Option<Duration>| time.map(|time| time.as_millis() as u64);
    let holder = |holder: &Holder| json!({ "host": holder.host, "pid": holder.pid });
    json!({
        "key": status.key,
        "host": status.holder.as_ref().map(|holder| &holder.host),
        "pid": status.holder.as_ref().map(|holder| holder.pid),
        "held_for_ms": millis(status.held_for),
        "time_left_ms": millis(status.time_left),
        "waiters": status.waiters,
        "holders": Value::from_iter(status.holders.iter().map(holder)),
        "is_released": status.is_released,
    })
}

/// Prints a row for each holder, and one for a key whose holder is unknown.
fn print_table(statuses: &[Status]) -> std::io::Result<()> {
    let header = ["KEY", "HOST", "PID", "HELD", "LEFT", "WAITERS", "STATE"].map(str::to_owned);
    let rows = statuses.iter().flat_map(|status| {
        let unknown = status.holders.is_empty().then_some(None);
        let holders = status.holders.iter().map(Some).chain(unknown);
        holders.map(|holder| to_row(status, holder))
    });
    output::print_table([header].into_iter().chain(rows))
}

fn to_row(status: &Status, holder: Option<&Holder>) -> [String; 7] {
    let state = match status.is_released {
        true => "released, kept for min_hold",
        false => "held",
    };
    let cells = [
        Some(status.key.escape_debug().to_string()),
        holder.map(|holder| holder.host.escape_debug().to_string()),
        holder.map(|holder| holder.pid.to_string()),
        status.held_for.map(output::format_duration),
        status.time_left.map(output::format_duration),
        Some(status.waiters.to_string()),
        Some(state.to_owned()),
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
}
