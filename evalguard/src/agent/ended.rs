//! The final status of the latest jobs to end, kept on disk so that it outlasts the agent.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::job::Status;
use crate::state::{Id, StateDir};

/// How many are kept. Older jobs have only their logs.
const KEPT: usize = 10_000;
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    status: T,
}

pub(super) struct Ended(PathBuf);

impl Ended {
    pub fn new(state: &StateDir) -> Self {
        Self(state.path().join("ended"))
    }

    pub fn insert(&self, status: &Status) -> Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        // No id starts with a dot.
        let draft = self.0.join(format!(".{}", status.job));
        fs::write(&draft, serde_json::to_vec(&Stored { format: FORMAT, status })?)?;
        Ok(fs::rename(draft, self.0.join(status.job.as_str()))?)
    }

    pub fn get(&self, job: &Id) -> Option<Status> {
        let stored: Stored<Status> =
            serde_json::from_slice(&fs::read(self.0.join(job.as_str())).ok()?).ok()?;
        (stored.format == FORMAT).then_some(stored.status)
    }

    pub fn prune(&self) {
        let files = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let dated = files.filter_map(|file| Some((file.metadata().ok()?.modified().ok()?, file.file_name())));
        let mut dated: Vec<_> = dated.collect();
        dated.sort();
        for (_, name) in dated.iter().rev().skip(KEPT) {
            let _ = fs::remove_file(self.0.join(name));
        }
    }
}
