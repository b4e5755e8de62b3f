//! What keeps a selected pod from running without the agent, since NRI fails open.
//!
//! Admission writes two things into the pod's specification, which cannot be edited afterwards:
//!
//! - A seccomp profile in a file that the agent writes only once the pod is guarded. Until then
//!   containerd cannot create any of its containers, and the kubelet keeps trying.
//! - In each container, a mount of a directory onto a file of procfs, which cannot succeed. The agent
//!   replaces it in the same answer that gives the container its tokens and the CA. So a container
//!   that the agent did not see fails to start, even if a dead or hung agent left the profile behind.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Settings;
use crate::container::replace;
use crate::state::Id;

/// The pod's annotation that holds its [`Ticket`].
pub const ANNOTATION: &str = "evalguard.admitted";

/// The runtime's error quotes this name.
pub const VOLUME: &str = "evalguard-agent-is-away";

/// One of the few files of procfs that runc lets a mount replace. The mount is replaced, not removed,
/// because containerd ignores a plugin's removals before 1.7.26.
pub const MOUNT: &str = "/proc/loadavg";

/// Under the kubelet's directory of seccomp profiles.
const FOLDER: &str = "evalguard";

/// What admission tells the agent of a pod, since NRI does not show its specification.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ticket {
    pub version: u32,
    /// Random, so that no pod shares a profile with one that is guarded already.
    pub hold: Id,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Id>,
    /// Declared and probed TCP ports.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listen: Vec<u16>,
    /// The search domains of `dnsConfig`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub search: Vec<String>,
    /// Why the pod can never be guarded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
}

impl Ticket {
    pub fn parse(annotation: Option<&str>) -> Result<Self> {
        let text =
            annotation.context("it was made before evalguard selected it: delete it, and make it again")?;
        let ticket: Self =
            serde_json::from_str(text).with_context(|| format!("its {ANNOTATION} is damaged"))?;
        ensure!(ticket.version == 1, "a later evalguard admitted it: upgrade this node's agent");
        Ok(ticket)
    }

    /// The pod's `localhostProfile`. The runtime's error quotes it.
    pub fn profile(&self) -> String {
        format!("{FOLDER}/waiting-for-the-agent-{}.json", self.hold)
    }

    /// Whether a `localhostProfile` is that of some pod, such as the one that this pod is a copy of.
    pub fn is_profile(path: &str) -> bool {
        path.split('/').next() == Some(FOLDER)
    }
}

/// The node's seccomp profiles: one for each pod whose containers may be created.
pub struct Profiles(PathBuf);

impl Profiles {
    pub fn new(settings: &Settings) -> Self {
        Self(settings.kubelet_dir.join("seccomp"))
    }

    pub fn directory(&self) -> PathBuf {
        self.0.join(FOLDER)
    }

    pub fn release(&self, ticket: &Ticket, profile: &Value) -> Result<()> {
        fs::create_dir_all(self.directory())?;
        replace(&self.0.join(ticket.profile()), 0o600, profile.to_string().as_bytes())
    }

    pub fn hold(&self, ticket: &Ticket) {
        remove(self.0.join(ticket.profile()));
    }

    pub fn hold_all(&self) {
        fs::read_dir(self.directory()).into_iter().flatten().flatten().for_each(|file| remove(file.path()));
    }
}

fn remove(path: PathBuf) {
    match fs::remove_file(&path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            tracing::warn!("cannot remove {}: {error}", path.display());
        }
        _ => {}
    }
}
