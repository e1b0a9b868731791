//! The text of a row's `log` column, which docs/lease-table.md describes. It does no I/O.
//!
//! A log is a series of writes. Each has a header line, and then a line for each of its operations.
//! Compaction replaces the start of a log with a *summary*, which lists the state that it had led to.
//!
//! The text has only ASCII letters, digits, spaces, newlines and `%-._:@`, so a statement can contain it
//! as a literal. The only text from outside, a host name, is percent-encoded.

use std::fmt::Write as _;
use std::str::{FromStr, Split};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::state::{Entry, Operation, State, Write};
use crate::backend::sql::dialect::table::FORMAT;
use crate::types::error::{Error, Result};
use crate::types::options::Mode;
use crate::types::status::Holder;

const ENCODED_IN_HOST: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// What a log leads to.
#[derive(Default)]
pub(super) struct Replay {
    pub(super) state: State,
    /// What each operation of the write that was asked for returned. It is `None` if the log does not
    /// have that write, as after a compaction.
    pub(super) results: Option<Vec<bool>>,
    pub(super) line_count: usize,
}

/// Applies each operation of `log`, and notes the results of the write with the id `write_id`.
pub(super) fn replay(log: &str, write_id: Option<u64>) -> Result<Replay> {
    let mut replay = Replay::default();
    let (mut current, mut is_noted) = (None, false);
    for line in log.split_terminator('\n') {
        replay.line_count += 1;
        let state = &mut replay.state;
        match (parse(line).ok_or_else(unreadable)?, current) {
            (Line::Header(write), _) => {
                state.expire(write.time);
                current = Some(write);
                // If a write was delivered twice, its first results count.
                is_noted = Some(write.id) == write_id && replay.results.is_none();
            }
            (_, None) => return Err(unreadable()),
            (Line::Operation(token, operation), Some(write)) => {
                let result = state.apply(write, token, &operation);
                if is_noted {
                    replay.results.get_or_insert_default().push(result);
                }
            }
            (Line::Holder(token, entry), _) => drop(state.holders.insert(token.into(), entry)),
            (Line::Waiter(token, entry), _) => state.waiters.push((token.into(), entry)),
            (Line::Cancelled(token, until), _) => drop(state.cancelled.insert(token.into(), until)),
        }
    }
    Ok(replay)
}

fn unreadable() -> Error {
    Error::config(format!(
        "the key's row in the lease table is not in the format {FORMAT}; if no later release of \
         distlock has written it, delete the row"
    ))
}

/// The line of one operation, with its newline.
pub(super) fn operation_line(token: &str, operation: &Operation) -> String {
    match operation {
        Operation::Acquire {
            mode,
            lease,
            place,
            arrived,
            process,
        } => {
            let (mode, process) = (mode.stored_name(), process_text(process));
            format!("acquire {token} {mode} {lease} {place} {arrived} {process}\n")
        }
        Operation::Renew { lease } => format!("renew {token} {lease}\n"),
        Operation::Release { keep } => format!("release {token} {keep}\n"),
        Operation::Cancel { duration } => format!("cancel {token} {duration}\n"),
    }
}

/// The shortest log that leads to `state`.
pub(super) fn summary(state: &State) -> String {
    let mut text = format!("{FORMAT} 0 0\n");
    let holders = state.holders.iter().map(|(token, entry)| {
        let role = if entry.is_released { "kept" } else { "holder" };
        (role, token, entry)
    });
    let waiters = (state.waiters.iter()).map(|(token, entry)| ("waiter", token, entry));
    for (role, token, entry) in holders.chain(waiters) {
        let (mode, process) = (entry.mode.stored_name(), process_text(&entry.process));
        let (since, until, id) = (entry.since, entry.until, entry.write_id);
        let _ = writeln!(text, "{role} {token} {mode} {since} {until} {id} {process}");
    }
    for (token, until) in &state.cancelled {
        let _ = writeln!(text, "cancelled {token} {until}");
    }
    text
}

fn process_text(process: &Holder) -> String {
    let host = utf8_percent_encode(&process.host, ENCODED_IN_HOST);
    format!("{}@{host}", process.pid)
}

enum Line<'a> {
    Header(Write),
    Operation(&'a str, Operation),
    Holder(&'a str, Entry),
    Waiter(&'a str, Entry),
    Cancelled(&'a str, u64),
}

fn parse(line: &str) -> Option<Line<'_>> {
    // A log that was read is sent back in a compaction, so it must have no other characters.
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b" %-._:@".contains(&byte);
    if !line.bytes().all(is_allowed) {
        return None;
    }
    let fields = &mut Fields(line.split(' '));
    let parsed = match fields.text()? {
        FORMAT => Line::Header(Write {
            time: fields.number()?,
            id: fields.number()?,
        }),
        "holder" => Line::Holder(fields.text()?, fields.entry(false)?),
        "kept" => Line::Holder(fields.text()?, fields.entry(true)?),
        "waiter" => Line::Waiter(fields.text()?, fields.entry(false)?),
        "cancelled" => Line::Cancelled(fields.text()?, fields.number()?),
        name => Line::Operation(fields.text()?, fields.operation(name)?),
    };
    fields.text().is_none().then_some(parsed)
}

/// The fields of a line that have not been read yet.
struct Fields<'a>(Split<'a, char>);

impl<'a> Fields<'a> {
    fn text(&mut self) -> Option<&'a str> {
        self.0.next()
    }

    fn number<T: FromStr>(&mut self) -> Option<T> {
        self.text()?.parse().ok()
    }

    fn mode(&mut self) -> Option<Mode> {
        match self.text()? {
            "x" => Some(Mode::Exclusive),
            "s" => Some(Mode::Shared),
            other => other.strip_prefix('p')?.parse().ok().map(Mode::Permits),
        }
    }

    fn process(&mut self) -> Option<Holder> {
        let (pid, host) = self.text()?.split_once('@')?;
        Some(Holder {
            host: percent_decode_str(host).decode_utf8_lossy().into_owned(),
            pid: pid.parse().ok()?,
        })
    }

    fn entry(&mut self, is_released: bool) -> Option<Entry> {
        Some(Entry {
            mode: self.mode()?,
            since: self.number()?,
            until: self.number()?,
            write_id: self.number()?,
            is_released,
            process: self.process()?,
        })
    }

    fn operation(&mut self, name: &str) -> Option<Operation> {
        Some(match name {
            "acquire" => Operation::Acquire {
                mode: self.mode()?,
                lease: self.number()?,
                place: self.number()?,
                arrived: self.number()?,
                process: self.process()?,
            },
            "renew" => Operation::Renew {
                lease: self.number()?,
            },
            "release" => Operation::Release {
                keep: self.number()?,
            },
            "cancel" => Operation::Cancel {
                duration: self.number()?,
            },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests;
