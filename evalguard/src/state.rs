//! The state directory: where one installation keeps its keys, logs and jobs.

use std::fmt;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

impl StateDir {
    /// `EVALGUARD_STATE_DIR`, or `/var/lib/evalguard`.
    pub fn from_env() -> Result<Self> {
        let path = std::env::var_os("EVALGUARD_STATE_DIR").filter(|path| !path.is_empty());
        Self::at(Path::new(path.as_deref().unwrap_or("/var/lib/evalguard".as_ref())))
    }

    pub fn at(path: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(path)?))
    }

    /// Makes the directories, and refuses ones that another user could have filled.
    pub fn create(&self) -> Result<()> {
        for (path, mode) in [
            (self.0.clone(), 0o755),
            (self.logs(), 0o711),
            (self.keys(), 0o700),
            (self.jobs(), 0o700),
            (self.runs(), 0o700),
            (self.supervisors(), 0o700),
        ] {
            let shown = path.display();
            let made = DirBuilder::new().recursive(true).mode(mode).create(&path);
            made.with_context(|| format!("cannot make {shown}"))?;
            let found = fs::metadata(&path)?;
            ensure!(
                found.uid() == 0 && found.mode() & 0o022 == 0,
                "{shown} holds evalguard's keys and logs, so only root may write it: \
                 run `chown root {shown} && chmod go-w {shown}`"
            );
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Private keys. Root's alone.
    pub fn keys(&self) -> PathBuf {
        self.0.join("keys")
    }

    /// Logs whose path nobody chose.
    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    /// One file for each live job.
    pub fn jobs(&self) -> PathBuf {
        self.0.join("jobs")
    }

    /// One file for each run that has a shared budget.
    pub fn runs(&self) -> PathBuf {
        self.0.join("runs")
    }

    /// One directory for each process that supervises jobs.
    pub fn supervisors(&self) -> PathBuf {
        self.0.join("supervisors")
    }

    pub fn agent_socket(&self) -> PathBuf {
        self.0.join("agent.sock")
    }
}

/// A job's or a run's id. Safe as a file name, and in any output.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Id(String);

impl Id {
    /// A new id that sorts by time, such as `job-20270102-094400-3fa9c2`.
    pub fn generate() -> Self {
        let time = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
        Self(format!("job-{time}-{}", hex::encode(crate::sys::random::<3>())))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Id {
    type Error = anyhow::Error;

    fn try_from(id: String) -> Result<Self> {
        ensure!(
            id.len() <= 128
                && id.starts_with(|c: char| c.is_ascii_alphanumeric())
                && id.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)),
            "an id has 1 to 128 letters, digits, dots, dashes and underscores, \
             and starts with a letter or digit"
        );
        Ok(Self(id))
    }
}

impl FromStr for Id {
    type Err = anyhow::Error;

    fn from_str(id: &str) -> Result<Self> {
        id.to_owned().try_into()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
