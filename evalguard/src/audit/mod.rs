//! The log: a hash chain with signed checkpoints, one file for each job.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::record::{Attempt, End, Event, Start};
use crate::state::{Id, StateDir};

/// Writes every log of one supervisor, off the path of any verdict.
pub struct Writer {}

/// One job's log. No method but `close` and `suspend` waits for the disk.
pub struct Log {}

/// What a log held when it was taken up again.
pub struct Resumed {
    /// The sum of the counts of its `allow`, `deny` and `lost` records.
    pub attempts: u64,
    /// The sum of the counts of its `lost` records.
    pub lost: u64,
    pub has_trip: bool,
    /// It ends with its `end` record already, and takes no more.
    pub closed: bool,
}

impl Writer {
    /// Loads the signing key, making it on first use.
    pub fn open(_state: &StateDir) -> Result<Self> {
        todo!()
    }

    /// Creates a log, exclusively and following no symlink, and writes its `start` record.
    /// With no `path`, it goes under the state directory. `owner` may read it.
    pub fn create(&self, _job: &Id, _path: Option<&Path>, _owner: u32, _start: Start) -> Result<Log> {
        todo!()
    }

    /// Goes on with a log whose writer stopped or died.
    pub fn resume(&self, _job: &Id, _path: &Path) -> Result<(Log, Resumed)> {
        todo!()
    }
}

impl Log {
    pub fn path(&self) -> PathBuf {
        todo!()
    }

    /// Records `count` attempts, folding repeats. Past the log's bounds on memory and disk, it
    /// keeps less detail, and last of all counts them in a `lost` record.
    pub fn attempt(&self, _attempt: Attempt, _count: u64) {
        todo!()
    }

    /// Records anything else, after the attempts recorded before it.
    pub fn event(&self, _event: Event) {
        todo!()
    }

    /// The sum of the counts of this log's `lost` records, written or waiting.
    pub fn lost(&self) -> u64 {
        todo!()
    }

    /// Whether a write has failed. What could not be written is kept, and tried again.
    pub fn failed(&self) -> bool {
        todo!()
    }

    /// Writes all that waits and a checkpoint, and leaves the log to be resumed.
    pub fn suspend(&self) -> Result<()> {
        todo!()
    }

    /// Writes all that waits and the signed `end`, and syncs.
    pub fn close(&self, _end: End) -> Result<()> {
        todo!()
    }
}
