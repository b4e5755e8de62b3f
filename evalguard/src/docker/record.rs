//! What the agent keeps about each guarded container, from its first start until it is removed.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::container::ContainerId;
use super::seat::Resolver;
use crate::container::replace;
use crate::state::{Id, StateDir};

/// Stored, so a field is only ever added, with a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub job: Id,
    pub project: Option<String>,
    /// The policy that it was selected for. Its job may have been given another since.
    pub policy: String,
    pub run: Option<Id>,
    /// Docker's directory for the container.
    pub directory: PathBuf,
    /// Where the runtime writes the id of its first process.
    pub pid_file: PathBuf,
    /// It has a network namespace of its own.
    pub own_network: bool,
    pub resolver: Option<Resolver>,
    /// The cgroup of its latest start.
    pub cgroup: Option<PathBuf>,
}

impl Record {
    pub fn exists(state: &StateDir, id: &ContainerId) -> Result<bool> {
        Ok(fs::exists(path(state, id))?)
    }

    pub fn save(&self, state: &StateDir, id: &ContainerId) -> Result<()> {
        replace(&path(state, id), 0o600, &serde_json::to_vec(self)?)
    }

    pub fn remove(state: &StateDir, id: &ContainerId) -> Result<()> {
        Ok(fs::remove_file(path(state, id))?)
    }

    pub fn all(state: &StateDir) -> Result<HashMap<ContainerId, Self>> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory(state))?;
        let mut records = HashMap::new();
        for entry in fs::read_dir(directory(state))? {
            let path = entry?.path();
            let Some(id) = path.file_stem().and_then(|stem| stem.to_str()?.parse().ok()) else { continue };
            match serde_json::from_slice(&fs::read(&path)?) {
                Ok(record) => drop(records.insert(id, record)),
                // A power cut can leave one empty. The shim still sends its container to the agent.
                Err(error) => tracing::warn!("cannot read {}: {error}", path.display()),
            }
        }
        Ok(records)
    }
}

pub fn directory(state: &StateDir) -> PathBuf {
    state.path().join("docker")
}

fn path(state: &StateDir, id: &ContainerId) -> PathBuf {
    directory(state).join(format!("{id}.json"))
}
