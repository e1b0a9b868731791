//! The file of one worker process. Nothing is buffered, so what it wrote survives SIGKILL.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};

use super::Event;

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
pub struct Follower {
    file: BufReader<File>,
    /// May end halfway, where the writer is busy or was killed.
    line: String,
}

impl Follower {
    pub fn create(path: &Path) -> Result<Self> {
        File::create_new(path)?;
        Ok(Self {
            file: BufReader::new(File::open(path)?),
            line: String::new(),
        })
    }

    /// `None` at the present end.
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
