//! What a job leaves in the state directory, so that another supervisor can take it up.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use evalguard_common::budget::{Ledger, Limit};
use evalguard_common::maps::Ports;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{JobSpec, SeatSpec};
use crate::record::Ending;
use crate::state::{Id, StateDir};

const FORMAT: u32 = 1;

/// `jobs/ID.json`
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredJob {
    pub spec: std::sync::Arc<JobSpec>,
    /// The name of its supervisor's directory.
    pub supervisor: String,
    pub serial: u64,
    pub slot: u32,
    /// Its tokens are minted from this.
    pub seed: [u8; 32],
    pub started: Timestamp,
    pub seats: Vec<StoredSeat>,
    /// Whether any seat has ever been proven.
    pub guarded: bool,
    /// Set as the first step of ending, so that the ending is finished after a crash.
    pub ending: Option<Ending>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredSeat {
    pub spec: SeatSpec,
    /// The cgroup's id. Zero while an own cgroup is about to be made.
    pub cgroup: u64,
    pub netns: u64,
    pub ports: Ports,
    /// evalguard made the cgroup, and destroys it.
    pub own: bool,
    /// The canary has been refused. Until then, evalguard may have frozen the cgroup.
    pub proven: bool,
}

/// A ledger's counts, for when the maps are gone: after a reboot, or between a run's jobs.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// By [`Limit`], from `Connects` to `Denials`.
    used: [u64; 5],
    tripped: u64,
}

impl Tally {
    pub fn of(ledger: &Ledger) -> Self {
        Self {
            used: std::array::from_fn(|n| ledger.used(Limit::ALL[n]).get()),
            tripped: ledger.tripped.get(),
        }
    }

    /// Starts a ledger from these counts. Its limits are set afterwards.
    pub fn restore(&self, ledger: &Ledger) {
        self.used.iter().zip(Limit::ALL).for_each(|(&used, limit)| ledger.used(limit).set(used));
        ledger.tripped.set(self.tripped);
        ledger.cut_at.set(if self.tripped == 0 { u64::MAX } else { 0 });
    }
}

pub fn job_path(state: &StateDir, id: &Id) -> PathBuf {
    state.jobs().join(format!("{id}.json"))
}

/// Where a job's [`Tally`] is kept.
pub fn tally_path(state: &StateDir, id: &Id) -> PathBuf {
    state.jobs().join(format!("{id}.tally"))
}

/// Every stored job. One that cannot be read is reported, and left alone.
pub fn all_jobs(state: &StateDir) -> Result<Vec<StoredJob>> {
    let directory = state.jobs();
    let entries = match fs::read_dir(&directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => {
            entries.with_context(|| format!("cannot read {}; this needs root", directory.display()))?
        }
    };
    let paths =
        entries.flatten().map(|entry| entry.path()).filter(|path| path.extension() == Some("json".as_ref()));
    let jobs =
        paths.filter_map(|path| read(&path).inspect_err(|error| tracing::warn!("{error:#}")).ok().flatten());
    Ok(jobs.collect())
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let file: Versioned<T> =
        serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display()))?;
    ensure!(file.format == FORMAT, "{} was written by a later evalguard", path.display());
    Ok(Some(file.content))
}

/// Replaces a file in one step.
pub fn write(path: &Path, content: &impl Serialize) -> Result<()> {
    let written = draft(path, content).and_then(|file| Ok(file.persist(path)?));
    written.map(drop).with_context(|| format!("cannot write {}", path.display()))
}

/// Writes a job's first record, unless a live job has its id.
pub fn create(state: &StateDir, job: &StoredJob) -> Result<()> {
    let path = job_path(state, &job.spec.id);
    match draft(&path, job).and_then(|file| Ok(file.persist_noclobber(&path)?)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => bail!(taken(&job.spec.id)),
        written => written.map(drop).with_context(|| format!("cannot write {}", path.display())),
    }
}

pub fn taken(id: &Id) -> String {
    format!("a live job has the id {id}: choose another with --job")
}

fn draft(path: &Path, content: &impl Serialize) -> io::Result<tempfile::NamedTempFile> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(&serde_json::to_vec(&Versioned { format: FORMAT, content })?)?;
    Ok(file)
}

/// Waits for the lock that an installation's supervisors take for changes to what they share.
pub fn lock(state: &StateDir) -> Result<Locked> {
    let directory = File::open(state.supervisors())?;
    directory.lock()?;
    Ok(Locked(directory))
}

/// Unlocks when dropped, even if a child has inherited the descriptor.
pub struct Locked(File);

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
