//! The journal is the file in which one worker process records its events.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};

use super::Event;

/// The writing side. Nothing is buffered, so every recorded event survives a SIGKILL.
pub struct Journal(File);

impl Journal {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(File::options().append(true).open(path)?))
    }

    pub fn record(&self, event: Event) {
        let line = format!("{event}\n");
        (&self.0)
            .write_all(line.as_bytes())
            .expect("write to the journal");
    }
}

/// Reads a journal while it grows.
pub struct JournalReader {
    file: BufReader<File>,
    /// The line being read. It is incomplete if the writer is in mid-write, or was killed there.
    line: String,
}

impl JournalReader {
    /// Creates the empty file that a worker will append to.
    pub fn create(path: &Path) -> Result<Self> {
        File::create_new(path)?;
        Ok(Self {
            file: BufReader::new(File::open(path)?),
            line: String::new(),
        })
    }

    /// Returns `None` if no further complete line has been written yet.
    pub fn next_event(&mut self) -> Result<Option<Event>> {
        self.file.read_line(&mut self.line)?;
        let Some(line) = self.line.strip_suffix('\n') else {
            return Ok(None);
        };
        let event = Event::parse(line).with_context(|| format!("a bad journal line: {line:?}"))?;
        self.line.clear();
        Ok(Some(event))
    }
}
