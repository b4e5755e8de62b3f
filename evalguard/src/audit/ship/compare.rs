//! `log verify --against`: a log beside the copy that its node could not rewrite.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use walkdir::WalkDir;

use super::config::Config;
use super::outbox::log_id;
use super::segments::segment;
use super::store::Store;
use crate::state::{Id, StateDir};

#[derive(Debug, Default)]
pub struct Comparison {
    /// The first line at which the log departs from the copy, and how.
    pub departure: Option<(u64, &'static str)>,
    /// The first line that the copy lacks.
    pub uncovered: Option<u64>,
    /// The copy's other logs with this job id.
    pub namesakes: BTreeSet<String>,
}

/// `copy` is `s3://BUCKET/PREFIX`, a folder of downloaded segments, or a file.
pub fn compare(state: &StateDir, log: &File, job: &Id, copy: &Path) -> Result<Comparison> {
    let id = log_id(log)?;
    let mut walk = Walk { log, length: log.metadata()?.len(), spans: Vec::new(), departure: None };
    let mut namesakes = BTreeSet::new();
    let mut is_ours = |other: &str| {
        namesakes.extend((other != id).then(|| other.to_owned()));
        other == id
    };

    if let Some(location) = copy.to_str().and_then(|copy| copy.strip_prefix("s3://")) {
        let store = Store::new(Config::for_reading(state, location)?)?;
        for version in store.versions(job.as_str())? {
            if let Some((_, offset)) = segment(Path::new(&version.key)).filter(|(log, _)| is_ours(log)) {
                walk.piece(offset, store.get(job.as_str(), &version)?)?;
            }
        }
    } else if copy.is_dir() {
        for entry in WalkDir::new(copy.canonicalize()?) {
            let path = entry?.into_path();
            let of_job = path.ancestors().nth(2).is_some_and(|folder| folder.ends_with(job.as_str()));
            if let Some((_, offset)) =
                segment(&path).filter(|(log, _)| (of_job || *log == id) && is_ours(log))
            {
                walk.piece(offset, File::open(&path)?)?;
            }
        }
    } else {
        walk.piece(0, File::open(copy).with_context(|| format!("cannot open {}", copy.display()))?)?;
    }

    if walk.spans.is_empty() {
        ensure!(!namesakes.is_empty(), "{} holds no log of the job {job}", copy.display());
        walk.departure = Some((0, "every log of this job in the copy starts with another line"));
    }
    walk.spans.sort_unstable();
    let covered = walk.spans.iter().fold(0, |end, &(from, to)| if from <= end { end.max(to) } else { end });
    Ok(Comparison {
        departure: walk.departure.map(|(at, how)| line_at(log, at).map(|line| (line, how))).transpose()?,
        uncovered: (covered < walk.length).then(|| line_at(log, covered)).transpose()?,
        namesakes,
    })
}

struct Walk<'a> {
    log: &'a File,
    length: u64,
    /// The ranges of bytes that the copy has.
    spans: Vec<(u64, u64)>,
    departure: Option<(u64, &'static str)>,
}

impl Walk<'_> {
    fn piece(&mut self, offset: u64, piece: impl Read) -> io::Result<()> {
        let (mut piece, mut at) = (BufReader::with_capacity(128 << 10, piece), offset);
        let mut ours = Vec::new();
        while let theirs @ [_, ..] = piece.fill_buf()? {
            ours.resize(self.length.saturating_sub(at).min(theirs.len() as u64) as usize, 0);
            self.log.read_exact_at(&mut ours, at)?;
            if ours != theirs {
                let departure = match ours.iter().zip(theirs).position(|(ours, theirs)| ours != theirs) {
                    Some(index) => (at + index as u64, "it differs from the copy"),
                    None => (self.length, "the log ends here, and the copy goes on"),
                };
                self.departure = self.departure.into_iter().chain([departure]).min();
                break;
            }
            at += ours.len() as u64;
            piece.consume(ours.len());
        }
        self.spans.push((offset, at));
        Ok(())
    }
}

fn line_at(mut log: &File, offset: u64) -> io::Result<u64> {
    log.rewind()?;
    let (mut before, mut line) = (BufReader::new(log.take(offset)), 1);
    while let bytes @ [_, ..] = before.fill_buf()? {
        let length = bytes.len();
        line += memchr::memchr_iter(b'\n', bytes).count() as u64;
        before.consume(length);
    }
    Ok(line)
}
