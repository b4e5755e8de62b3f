//! The agent's configuration file.

use std::fs;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use toml::de::{DeTable, ValueDeserializer};

use super::trust;
use crate::state::StateDir;

pub const DEFAULT_PATH: &str = "/etc/evalguard/agent.toml";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: u32,
    /// Holds `NAME.toml` for each policy that is chosen by name.
    pub policy_dir: PathBuf,
    /// The name or number of the group whose members may use the agent without root.
    pub group: Option<String>,
    /// The most live jobs that one member may have.
    pub max_jobs_per_member: usize,
    /// Where metrics, health and readiness are served over TCP.
    pub metrics: Option<SocketAddr>,
    // These belong to the modules of the same names, which read them with `section`.
    docker: Option<IgnoredAny>,
    kubernetes: Option<IgnoredAny>,
    /// The file that this came from, if there is one.
    #[serde(skip)]
    path: Option<PathBuf>,
    #[serde(skip)]
    text: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: 1,
            policy_dir: "/etc/evalguard/policies".into(),
            group: None,
            max_jobs_per_member: 256,
            metrics: None,
            docker: None,
            kubernetes: None,
            path: None,
            text: String::new(),
        }
    }
}

impl Config {
    /// Reads the given file, which must exist, or else the default one, which need not.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let path = match path {
            Some(path) => std::path::absolute(path)?,
            None if fs::exists(DEFAULT_PATH)? => DEFAULT_PATH.into(),
            None => return Ok(Self::default()),
        };
        let text = trust::read(&path)?;
        let mut config: Self = toml::from_str(&text).with_context(|| path.display().to_string())?;
        ensure!(config.version == 1, "{}: this evalguard reads only `version = 1`", path.display());
        config.policy_dir = path.with_file_name("").join(&config.policy_dir);
        Ok(Self { path: Some(path), text, ..config })
    }

    /// Reads the file that the installation's agent last ran with, whether or not it runs now.
    pub fn of_installation(state: &StateDir) -> Result<Self> {
        match fs::read_link(link(state)) {
            Ok(path) => Self::load(Some(&path)),
            Err(error) if error.kind() == ErrorKind::NotFound => Self::load(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", link(state).display())),
        }
    }

    /// Leaves word for [`Self::of_installation`].
    pub(super) fn announce(&self, state: &StateDir) -> Result<()> {
        let (link, draft) = (link(state), link(state).with_extension("new"));
        let _ = fs::remove_file(if self.path.is_some() { &draft } else { &link });
        if let Some(path) = &self.path {
            std::os::unix::fs::symlink(path, &draft)?;
            fs::rename(draft, link)?;
        }
        Ok(())
    }

    /// The file that this came from, if there is one.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// One top-level table of the file, if it is there.
    pub fn section<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(table) = DeTable::parse(&self.text)?.into_inner().remove(name) else { return Ok(None) };
        let section = T::deserialize(ValueDeserializer::from(table)).map_err(|mut error| {
            error.set_input(Some(&self.text));
            error
        });
        section.map(Some).with_context(|| self.path.clone().unwrap_or_default().display().to_string())
    }

    pub fn group_id(&self) -> Result<Option<u32>> {
        let find = |name: &String| {
            let id = name.parse().ok().or_else(|| crate::sys::peer::group_named(name));
            id.with_context(|| format!("there is no group {name:?}: run `groupadd --system {name}`"))
        };
        self.group.as_ref().map(find).transpose()
    }
}

fn link(state: &StateDir) -> PathBuf {
    state.path().join("agent.toml.link")
}
