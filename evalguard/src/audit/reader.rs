//! Reads a log's records in one pass, verifying as it goes.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::chain::{Chain, Tail};
use super::keys::TrustedKeys;
use crate::record::Record;
use crate::report::{JobReport, Proof, Tally};
use crate::state::StateDir;

/// Far above the longest real line, which is a `start` with a very large policy.
const MAX_LINE: usize = 64 << 20;

/// The verdict, findings and hosts of one of this installation's logs, closed or still growing.
pub fn summarize(state: &StateDir, path: &Path) -> Result<JobReport> {
    let keys = TrustedKeys::of(state)?;
    let report = || Reader::new(open(path)?, &keys).report(path);
    report().with_context(|| format!("cannot read the log {}", path.display()))
}

/// Opens a log that a job may have been able to replace, say with a link or a FIFO.
fn open(path: &Path) -> Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)?;
    ensure!(file.metadata()?.is_file(), "it is not a file");
    Ok(file)
}

pub struct Reader<'k, R> {
    input: BufReader<R>,
    chain: Chain<'k>,
    /// The last line read, or as much of the next as there is.
    line: Vec<u8>,
}

impl<'k, R: Read> Reader<'k, R> {
    pub fn new(input: R, keys: &'k TrustedKeys) -> Self {
        Self { input: BufReader::with_capacity(128 << 10, input), chain: Chain::new(keys), line: Vec::new() }
    }

    /// The next record and its line, or `None` at the end. If the file grows, more follow.
    pub fn next_record(&mut self) -> Result<Option<(Record, &[u8])>> {
        loop {
            if self.line.ends_with(b"\n") {
                self.line.clear();
            }
            let room = MAX_LINE - self.line.len();
            (&mut self.input).take(room as u64).read_until(b'\n', &mut self.line)?;
            let Some(line) = self.line.strip_suffix(b"\n") else {
                if self.line.len() == MAX_LINE {
                    self.chain.refuse("it is longer than 64 MiB");
                }
                return Ok(None);
            };
            let record = self.chain.feed(line);
            if let Some(format) = self.chain.newer_format {
                bail!("the log has format {format}, which needs a later release of evalguard");
            } else if let Some(record) = record {
                return Ok(Some((record, &self.line)));
            }
        }
    }

    pub fn report(mut self, path: &Path) -> Result<JobReport> {
        let mut tally = Tally::default();
        while let Some((record, _)) = self.next_record()? {
            tally.add(record);
        }
        Ok(tally.finish(path, self.judge()))
    }

    /// Reads what is left, and judges the whole.
    pub fn finish(mut self) -> Result<Proof> {
        while self.next_record()?.is_some() {}
        Ok(self.judge())
    }

    /// Judges what has been read, once `next_record` has returned `None`.
    pub fn judge(&mut self) -> Proof {
        self.chain.finish(&self.line)
    }

    pub(super) fn into_tail(self) -> Tail {
        self.chain.into_tail(&self.line)
    }
}
