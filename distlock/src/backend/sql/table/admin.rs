//! `status`, `list` and `force_release` on the lease table.

use std::sync::Arc;
use std::time::Duration;

use super::requests::ReadPage;
use super::rows::{MIN_CANCEL_DURATION, Rows, Snapshot};
use super::state::Operation;
use crate::backend::sql::dialect::table::{COUNTER_ID, PAGE_ROWS};
use crate::types::error::Result;
use crate::types::status::Status;

pub(super) async fn status(rows: &Rows, key: &str) -> Result<Option<Status>> {
    Ok(status_of(rows, key, &rows.read(rows.key(key).id).await?))
}

pub(super) async fn list(rows: &Rows, start: &str) -> Result<Vec<Status>> {
    let (mut held, mut after) = (Vec::new(), COUNTER_ID);
    loop {
        let start = format!("{}{start}", rows.prefix);
        let page = rows.pages.send(ReadPage { start, after }).await.result?;
        for (name, row) in &page {
            if let Some(key) = String::from_utf8_lossy(name).strip_prefix(&rows.prefix) {
                held.extend(status_of(rows, key, &Snapshot::of(row)?));
            }
            after = row.id;
        }
        if page.len() < PAGE_ROWS {
            return Ok(held);
        }
    }
}

/// The write names the holders that were read. So it cannot take the key from a later holder, however
/// late or often it arrives.
pub(super) async fn force_release(rows: &Arc<Rows>, key: &str) -> Result<Option<Status>> {
    let row_key = rows.key(key);
    let before = rows.read(row_key.id).await?;
    let Some(status) = status_of(rows, key, &before) else {
        return Ok(None);
    };
    let duration = MIN_CANCEL_DURATION;
    let operations = before.state.holders.keys().flat_map(|token| {
        let both = [
            Operation::Release { keep: 0 },
            Operation::Cancel { duration },
        ];
        both.map(|operation| (Arc::from(token.as_str()), operation))
    });
    let appended = rows.append(&row_key, operations.collect()).await.result?;
    rows.clean_up(row_key.id, &appended.row).await;
    Ok(Some(status))
}

fn status_of(rows: &Rows, key: &str, Snapshot { state, now }: &Snapshot) -> Option<Status> {
    let holders = || state.holders.values();
    let since = holders().map(|holder| holder.since).min()?;
    let until = holders().map(|holder| holder.until).max()?;
    let of_others = (state.waiters.iter()).filter(|(token, _)| !rows.is_own_token(token));
    Some(Status {
        key: key.to_owned(),
        holder: holders().next().map(|holder| holder.process.clone()),
        holders: holders().map(|holder| holder.process.clone()).collect(),
        is_released: holders().all(|holder| holder.is_released),
        held_for: Some(Duration::from_micros(now.saturating_sub(since))),
        time_left: Some(Duration::from_micros(until.saturating_sub(*now))),
        waiters: of_others.count(),
    })
}
