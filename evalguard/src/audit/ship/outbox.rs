//! Segments that wait to be shipped. They are copies, so they outlive an outage, their supervisor
//! and the log itself.
//!
//! `JOB+LOG+OFFSET.jsonl` is a segment, and goes to `JOB/LOG/OFFSET.jsonl`. `JOB+LOG.next` holds the
//! offset of an open log's next segment.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::store::Store;
use crate::audit::line::sha256;
use crate::state::{Id, StateDir};

const MAX_SEGMENT: u64 = 8 << 20;

#[derive(Clone)]
pub struct Outbox(PathBuf);

impl Outbox {
    pub fn of(state: &StateDir) -> Result<Self> {
        let path = state.path().join("outbox");
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        Ok(Self(path))
    }

    /// The waiting segments whose names start with `stem`, in order.
    pub fn waiting(&self, stem: &str) -> io::Result<Vec<String>> {
        let names = fs::read_dir(&self.0)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut names: Vec<_> =
            names.filter(|name| name.starts_with(stem) && name.ends_with(".jsonl")).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// Ships those segments, and returns how many. It stops at the first failure.
    pub fn send(&self, store: &Store, stem: &str, deadline: Option<Instant>) -> Result<usize> {
        let mut sent = 0;
        for name in self.waiting(stem)? {
            let path = self.0.join(&name);
            let bytes = match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                bytes => bytes?,
            };
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            ensure!(left != Some(Duration::ZERO), "the log store is slow");
            // Two supervisors may both ship a segment. The store then holds the same bytes twice.
            store.put(&name.replace('+', "/"), &bytes, left.unwrap_or(super::store::PATIENCE))?;
            remove(&path)?;
            sent += 1;
        }
        Ok(sent)
    }
}

/// Cuts one open log into segments.
pub struct Cutter {
    outbox: Outbox,
    file: Arc<File>,
    /// `JOB+LOG`
    pub stem: String,
    next: u64,
}

impl Cutter {
    pub fn new(outbox: &Outbox, job: &Id, file: Arc<File>) -> Result<Self> {
        let stem = format!("{job}+{}", log_id(&file)?);
        let next = fs::read_to_string(outbox.0.join(format!("{stem}.next")));
        let next = next.ok().and_then(|next| next.parse().ok()).unwrap_or(0);
        ensure!(next <= file.metadata()?.len(), "it is shorter than what was shipped of it");
        Ok(Self { outbox: outbox.clone(), file, stem, next })
    }

    pub fn cut(&mut self) -> io::Result<()> {
        let length = self.file.metadata()?.len();
        if length > self.next {
            // A power cut must not leave the log shorter than its copy.
            self.file.sync_data()?;
        }
        while length > self.next {
            let mut bytes = vec![0; (length - self.next).min(MAX_SEGMENT) as usize];
            self.file.read_exact_at(&mut bytes, self.next)?;
            bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(bytes.len(), |newline| newline + 1));
            let mut segment = tempfile::NamedTempFile::new_in(&self.outbox.0)?;
            segment.write_all(&bytes)?;
            segment.as_file().sync_data()?;
            segment.persist(self.outbox.0.join(format!("{}+{:016}.jsonl", self.stem, self.next)))?;
            File::open(&self.outbox.0)?.sync_all()?;
            self.next += bytes.len() as u64;
            // If this is lost, the log is shipped again from its start.
            fs::write(self.cursor(), self.next.to_string())?;
        }
        Ok(())
    }

    /// Cuts the last segment of a closed log.
    pub fn finish(&mut self) -> io::Result<()> {
        self.cut().and_then(|()| remove(&self.cursor()))
    }

    fn cursor(&self) -> PathBuf {
        self.outbox.0.join(format!("{}.next", self.stem))
    }
}

/// Tells apart logs of one job id: the beginning of the first line's hash. Moves the file's offset.
pub fn log_id(mut file: &File) -> io::Result<String> {
    io::Seek::rewind(&mut file)?;
    let line = BufReader::new(file).split(b'\n').next().transpose()?.unwrap_or_default();
    Ok(hex::encode(&sha256(&line)[..8]))
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
