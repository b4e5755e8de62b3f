//! What guarding a container takes, whichever runtime or orchestrator starts it.

pub mod environment;
pub mod mounts;
pub mod oci;
pub mod seccomp;
mod trust;

use std::fs::Permissions;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

pub use trust::Trust;

use crate::sys::netns::Netns;

/// The addresses at which other containers can reach a network namespace.
pub fn addresses_of(netns: &Path) -> Result<Vec<IpAddr>> {
    let all = Netns::open(netns).and_then(|netns| netns.addresses());
    let mut all = all.context("cannot list the container's addresses")?;
    all.retain(|address| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()));
    Ok(all)
}

/// Replaces a file in one step, since a runtime or a container may be reading it.
pub fn replace(path: &Path, mode: u32, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().context("it has no directory")?)?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.write_all(bytes)?;
        anyhow::Ok(draft.into_temp_path().persist(path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
