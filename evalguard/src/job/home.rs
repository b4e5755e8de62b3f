//! A supervisor's directory. It holds the ids of the maps, and is locked while its supervisor lives.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::store;
use crate::kernel::{MapIds, Maps};
use crate::state::StateDir;

pub const AGENT: &str = "agent";

pub struct Home {
    pub name: String,
    pub path: PathBuf,
    _lock: File,
}

impl Home {
    /// Makes the directory if need be. `None` if its supervisor lives.
    pub fn claim(state: &StateDir, name: &str, _: &store::Locked) -> Result<Option<Self>> {
        let path = state.supervisors().join(name);
        fs::create_dir_all(&path).with_context(|| format!("cannot make {}", path.display()))?;
        let lock = File::open(&path)?;
        Ok(lock.try_lock().is_ok().then(|| Self { name: name.to_owned(), path, _lock: lock }))
    }

    /// Claims the directory of every `run` that has died.
    pub fn abandoned(state: &StateDir, locked: &store::Locked) -> Result<Vec<Self>> {
        let names =
            fs::read_dir(state.supervisors())?.flatten().flat_map(|entry| entry.file_name().into_string());
        names
            .filter(|name| name != AGENT)
            .filter_map(|name| Self::claim(state, &name, locked).transpose())
            .collect()
    }

    pub fn is_lived_in(state: &StateDir, name: &str, _: &store::Locked) -> bool {
        File::open(state.supervisors().join(name)).is_ok_and(|directory| directory.try_lock().is_err())
    }

    /// The maps of the supervisor of this name, if the kernel still has them.
    pub fn maps(state: &StateDir, name: &str) -> Result<Option<Maps>> {
        let ids: Option<MapIds> = store::read(&state.supervisors().join(name).join("maps.json"))?;
        Ok(ids.map(|ids| Maps::open(&ids)).transpose()?.flatten())
    }

    pub fn note_maps(&self, maps: &Maps) -> Result<()> {
        store::write(&self.path.join("maps.json"), &maps.ids()?)
    }

    pub fn remove(&self, _: &store::Locked) -> Result<()> {
        fs::remove_dir_all(&self.path).with_context(|| format!("cannot remove {}", self.path.display()))
    }
}
