//! Finds out whether a connection keeps its server session to itself, and changes nothing there.
//!
//! A pooler in transaction or statement mode lends a session to one client after another. Each of them
//! could then acquire the locks that the others hold, and a lock would outlast its client.
//!
//! # Algorithm
//!
//! A server announces the id of its process at login. A pooler announces a number of its own, so if that
//! is the session's real id, there is no pooler and nothing more is sent.
//!
//! Otherwise a second connection B is opened beside ours, A, and they send probes in the order
//! A, B, A, A, B. A probe reads the id of its session, and the number of transactions that the session
//! has begun.
//!
//! - If A or B sees two sessions, or both see the same one, sessions are shared.
//! - If each sees one session that has begun no other transaction in between, they are not. A pool that
//!   lends its newest free session would have given B's to the second probe of A, and one that lends its
//!   oldest would have given it to the third at the latest. Only another client could have prevented
//!   that, by using one of the two sessions, and the counts would show it.
//! - If B gets no session while that of A is idle and keeps answering, the pool is full and does not
//!   lend A's session.
//!
//! The server itself sometimes runs a transaction in an idle session, so a gap in the counts proves
//! nothing. The probes are then repeated.
//!
//! No probe opens a transaction block, because PgBouncer in statement mode would close the session.

use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

use super::client::{Client, number_at};
use super::connect::{Attempt, Opened};
use crate::backend::timeout::with_timeout;
use crate::types::error::{Error, Result};

/// If the counts have a gap in this many rounds, the sessions count as shared.
const ROUNDS: usize = 5;

/// How often A must answer while B waits for a session, before the pool counts as full. A pause comes
/// before each answer, so a single stall of this process or of the pooler does not look like that.
const ANSWERS_WHILE_WAITING: u32 = 4;

/// The limits for each of those pauses.
const MIN_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_millis(250);

/// Every transaction holds a lock on its virtual id, whose second part counts the session's
/// transactions.
///
/// The last column never runs. It is for a proxy such as Amazon RDS Proxy, which reads the statements,
/// and stops sharing a session once its client calls one of these functions.
const PROBE: &str = "SELECT pid, split_part(virtualxid, '/', 2), CASE WHEN false \
    THEN set_config('distlock.session', pg_try_advisory_lock(0)::text, false) END \
    FROM pg_locks WHERE pid = pg_backend_pid() AND virtualxid = virtualtransaction";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pooling {
    /// The connection is direct, or goes through a proxy that only forwards bytes.
    None,
    /// A pooler gives the connection one session for as long as it is open.
    Session,
    /// A pooler is in transaction or statement mode.
    Shared,
}

#[derive(Clone, Copy)]
struct Probe {
    pid: u64,
    transactions: u64,
}

pub(super) async fn detect(attempt: &Attempt<'_>, opened: &Opened<'_>) -> Result<Pooling> {
    if opened.is_direct() {
        return Ok(Pooling::None);
    }
    let note = "distlock briefly needs a second connection, to find out the pooler's mode";
    // Within their limits, the pauses take a third of the time that is left.
    let pause = (attempt.time_left() / (3 * ANSWERS_WHILE_WAITING)).clamp(MIN_PAUSE, MAX_PAUSE);
    let attempt = attempt.extend();
    let second = attempt.open_beside(opened).await;
    let second = second.map_err(|error| error.with_note(note))?;
    let server = format!("PostgreSQL at {}", opened.host);
    for _ in 0..ROUNDS {
        let round = run_round(&opened.client, &second, pause);
        // This is not under `connect_timeout`, which the pauses alone could use up.
        let round = with_timeout(attempt.time_left(), &server, round).await;
        let (a, b) = round.map_err(|error| error.with_note(note))?;
        if let Some(pooling) = judge(&a, &b) {
            return Ok(pooling);
        }
    }
    Ok(Pooling::Shared)
}

/// Returns the probes of A and those of B. B has none if it got no session.
async fn run_round(a: &Client, b: &Client, pause: Duration) -> Result<(Vec<Probe>, Vec<Probe>)> {
    let mut of_a = vec![probe(a).await?];
    let mut waiting = pin!(probe(b));
    for _ in 0..ANSWERS_WHILE_WAITING {
        let reply = timeout(pause, &mut waiting).await;
        of_a.push(probe(a).await?);
        if let Ok(first) = reply {
            of_a.push(probe(a).await?);
            return Ok((of_a, vec![first?, probe(b).await?]));
        }
    }
    Ok((of_a, Vec::new()))
}

async fn probe(client: &Client) -> Result<Probe> {
    let row = client.query_one(PROBE).await?;
    Ok(Probe {
        pid: number_at(&row, 0),
        transactions: number_at(&row, 1),
    })
}

/// Returns `None` if the round proves nothing.
fn judge(a: &[Probe], b: &[Probe]) -> Option<Pooling> {
    let mut pairs = a.windows(2).chain(b.windows(2));
    let has_moved = pairs.clone().any(|pair| pair[0].pid != pair[1].pid);
    let has_met = b.iter().any(|of_b| a.iter().any(|it| it.pid == of_b.pid));
    if has_moved || has_met {
        return Some(Pooling::Shared);
    }
    let has_no_gap = pairs.all(|it| it[1].transactions.checked_sub(it[0].transactions) == Some(1));
    has_no_gap.then_some(Pooling::Session)
}

pub(super) fn pooler_error() -> Error {
    Error::config(
        "the PostgreSQL session is not ours alone, as behind a pooler in transaction or statement \
         mode; connect directly, use session mode, or keep the locks in a table with table=name",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A real pool shows the last two cases only when its other clients have a rare timing.
    #[test]
    fn only_separate_sessions_without_other_transactions_prove_session_mode() {
        let judged = |a: &[(u64, u64)], b: &[(u64, u64)]| {
            let probe = |&(pid, transactions): &(u64, u64)| Probe { pid, transactions };
            let [a, b] = [a, b].map(|seen| Vec::from_iter(seen.iter().map(probe)));
            judge(&a, &b)
        };
        let (a, b) = ([(1, 5), (1, 6), (1, 7)], [(2, 8), (2, 9)]);
        assert_eq!(judged(&a, &b), Some(Pooling::Session));
        assert_eq!(judged(&a, &[]), Some(Pooling::Session));
        assert_eq!(judged(&a, &[(1, 8), (1, 9)]), Some(Pooling::Shared));
        assert_eq!(judged(&[(1, 5), (3, 6)], &b), Some(Pooling::Shared));
        assert_eq!(judged(&a, &[(2, 8), (2, 10)]), None);
        assert_eq!(judged(&[(1, 5), (1, 7)], &[]), None);
    }
}
