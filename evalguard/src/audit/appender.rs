//! The end of one log file.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;

use jiff::Timestamp;

use super::keys::SigningKey;
use super::line::{self, Link};
use crate::record::Event;
use crate::state::Id;

pub struct Appender {
    pub file: Arc<File>,
    job: Id,
    key: Arc<SigningKey>,
    link: Link,
    /// Chained already, so after a failed write these very bytes must come next.
    unwritten: Vec<u8>,
    signed: bool,
    pub unsynced: bool,
}

impl Appender {
    pub fn new(file: File, job: Id, key: Arc<SigningKey>, link: Link) -> Self {
        Self { file: Arc::new(file), job, key, link, unwritten: Vec::new(), signed: true, unsynced: false }
    }

    /// Returns the length of the line.
    pub fn push(&mut self, time: Timestamp, event: &Event) -> usize {
        let before = self.unwritten.len();
        if matches!(event, Event::End(_)) {
            // No later hash covers the end, so only a signature just before it can place an edit there.
            self.sign(time);
        }
        line::encode(&mut self.unwritten, &mut self.link, &self.key, &self.job, time, event);
        self.signed = line::is_signed(event);
        self.unwritten.len() - before
    }

    /// Adds a checkpoint, unless the last line is signed. Returns its length.
    pub fn sign(&mut self, time: Timestamp) -> usize {
        if self.signed { 0 } else { self.push(time, &Event::Checkpoint) }
    }

    /// Ends the line that a dead writer left open.
    pub fn end_line(&mut self) {
        self.unwritten.push(b'\n');
    }

    pub fn write(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            match (&*self.file).write(&self.unwritten) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => {
                    self.unwritten.drain(..written);
                    self.unsynced = true;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        // An idle job holds no buffer.
        self.unwritten = Vec::new();
        Ok(())
    }
}
