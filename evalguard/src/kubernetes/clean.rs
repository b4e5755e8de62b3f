//! Removing all that evalguard left on a node.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Settings;
use super::hold::Profiles;
use crate::job::{Role, Supervisor};
use crate::state::StateDir;

/// Takes the agent's place until the last guarded pod is gone and its log is shipped, and then
/// removes the state directory and the pods' seccomp profiles.
pub async fn clean(state: &StateDir, settings: &Settings) -> Result<()> {
    let supervisor = Supervisor::open(state, Role::Agent).await?;
    let mut told = 0;
    while let jobs @ [_, ..] = &supervisor.jobs()[..] {
        if std::mem::replace(&mut told, jobs.len()) != jobs.len() {
            let names: Vec<_> = jobs.iter().map(|job| job.id().as_str()).collect();
            tracing::warn!("waiting for guarded pods to end or be deleted: {}", names.join(", "));
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    // With no job left, this also removes the pin in /sys/fs/bpf.
    supervisor.stop().await?;
    if std::env::var_os("EVALGUARD_SHIP_CONFIG").is_some() {
        crate::audit::ship(state).context("logs are not shipped yet, so nothing is removed")?;
    }
    // The directories are mount points here, so they are removed through the node's own root.
    let on_node = |path: &Path| Path::new("/proc/1/root").join(path.strip_prefix("/").unwrap_or(path));
    let profiles = Profiles::new(settings).directory();
    for directory in [state.path(), &profiles] {
        for file in
            walkdir::WalkDir::new(directory).into_iter().flatten().filter(|file| file.file_type().is_file())
        {
            // Logs are append-only, where the file system can do that.
            let _ = fs::File::open(file.path()).map(|file| allow_removal(&file));
        }
        match fs::remove_dir_all(on_node(directory)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.with_context(|| format!("cannot remove {}", directory.display()))?,
        }
    }
    // It is others' too, unless it is empty.
    let _ = profiles.parent().map(|seccomp| fs::remove_dir(on_node(seccomp)));
    Ok(())
}

fn allow_removal(file: &fs::File) -> rustix::io::Result<()> {
    rustix::fs::ioctl_setflags(file, rustix::fs::ioctl_getflags(file)? - rustix::fs::IFlags::APPEND)
}
