//! Loading the policies that callers ask for, from files that can be trusted.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{Peer, Refusal, trust};
use crate::policy::{self, Check, Contents, Loaded, Overrides, Policy, Reader, Wanted};

/// How a request names its policy.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "a policy's name or absolute path")]
pub enum Choice {
    /// A name in the policy directory or, for root, an absolute path.
    Named(String),
    /// Loaded already by root's command, which may see other files than the agent does.
    Resolved(Box<Resolved>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resolved {
    pub resolved: Policy,
    pub name: Option<String>,
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
    /// Why a job that was not given evalguard's CA cannot have this policy.
    pub needs_ca: Option<String>,
}

/// `NAME.toml` in the directory, read afresh. It and all that it uses must be root's alone.
pub fn load_named(directory: &Path, name: &str, check: Option<Check>) -> Result<Loaded> {
    Ok(policy::load(Wanted::Named { directory, name }, &Overrides { check, ..Default::default() }, &Trusted)?)
}

pub fn names(directory: &Path) -> Vec<String> {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    let name = |file: fs::DirEntry| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned());
    let mut names: Vec<_> = files.filter_map(name).filter(|name| !name.starts_with('.')).collect();
    names.sort();
    names
}

impl Choice {
    /// Reads a command's argument. It is a file if it has a slash or ends in `.toml`.
    pub fn from_argument(argument: &Path, check: Option<Check>) -> Result<Self> {
        match argument.to_str().filter(|text| !text.contains('/') && !text.ends_with(".toml")) {
            Some(name) => Ok(Self::Named(name.to_owned())),
            None if !rustix::process::geteuid().is_root() => bail!(NAMES_ONLY),
            None => {
                let sudo = |variable| std::env::var(variable).ok()?.parse().ok();
                let reader = NamedByRoot { sudo: sudo("SUDO_UID").zip(sudo("SUDO_GID")) };
                Ok(Self::Resolved(Box::new(reader.load(argument, check)?)))
            }
        }
    }

    pub(super) fn resolve(self, directory: &Path, check: Option<Check>, peer: &Peer) -> Result<Resolved> {
        if !peer.is_root() && check.is_some_and(|check| check != Check::Request) {
            return Err(Refusal::forbidden("only root may weaken a policy's check"));
        }
        match self {
            Self::Named(name) if !name.contains('/') => {
                Ok(Resolved::new(load_named(directory, &name, check)?, Some(name)))
            }
            _ if !peer.is_root() => Err(Refusal::forbidden(NAMES_ONLY)),
            Self::Named(path) if path.starts_with('/') => {
                NamedByRoot { sudo: None }.load(path.as_ref(), check)
            }
            Self::Named(path) => bail!("the path {path:?} is not absolute"),
            Self::Resolved(resolved) => Ok(*resolved),
        }
    }
}

const NAMES_ONLY: &str =
    "only root may use a policy file: give the name of one in the agent's policy directory";

impl Resolved {
    fn new(loaded: Loaded, name: Option<String>) -> Self {
        let needs_ca = loaded.require_chosen_check().err().map(|refusal| refusal.to_string());
        Self { resolved: loaded.policy, name, files: loaded.files, warnings: loaded.warnings, needs_ca }
    }
}

/// Reads what only root can write or replace.
struct Trusted;

impl Reader for Trusted {
    fn read(&self, path: &Path) -> io::Result<Contents> {
        let canonical = path.canonicalize()?;
        trust::check(path).map_err(io::Error::other)?;
        Contents::read(File::open(path)?, Some(canonical))
    }
}

/// Reads a file that root pointed at, wherever it lies, if only root could have filled it. The
/// user and group who called sudo count as root.
struct NamedByRoot {
    sudo: Option<(u32, u32)>,
}

impl NamedByRoot {
    fn load(&self, path: &Path, check: Option<Check>) -> Result<Resolved> {
        let overrides = Overrides { check, ..Default::default() };
        Ok(Resolved::new(policy::load(Wanted::FileOrPreset(path), &overrides, self)?, None))
    }
}

impl Reader for NamedByRoot {
    fn read(&self, path: &Path) -> io::Result<Contents> {
        let file = File::open(path)?;
        let found = file.metadata()?;
        let (uid, gid) = self.sudo.unwrap_or_default();
        let forbidden = if self.sudo.is_some() && found.gid() == gid { 0o002 } else { 0o022 };
        if found.is_file() && (![0, uid].contains(&found.uid()) || found.mode() & forbidden != 0) {
            let shown = path.display();
            return Err(io::Error::other(format!(
                "it is not trusted, because users other than root can write it: \
                 run `chown root {shown} && chmod go-w {shown}`"
            )));
        }
        Contents::read(file, path.canonicalize().ok().filter(|_| found.is_file()))
    }
}
