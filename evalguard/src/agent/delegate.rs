//! Starts a root `run` for a member of the agent's group, and hands it the member's connection.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::process::Command;
use tokio::sync::Semaphore;

use super::{Access, Agent, Api, Peer};
use crate::sys::cgroup;

pub const ROUTE: &str = "/v1/run";

/// What the agent vouches for. Nothing in it is the member's own word.
#[derive(Serialize, Deserialize)]
pub struct Member {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub cgroup: PathBuf,
    pub policy_dir: PathBuf,
}

pub(super) fn add_route(agent: &Arc<Agent>, api: &mut Api) {
    let agent = Arc::clone(agent);
    let places = Mutex::new(HashMap::new());
    api.stream(ROUTE, Access::Member, move |call, connection| {
        let agent = Arc::clone(&agent);
        let new = || Arc::new(Semaphore::new(agent.config.max_jobs_per_member.min(Semaphore::MAX_PERMITS)));
        let place = Arc::clone(places.lock().entry(call.peer.uid).or_insert_with(new)).try_acquire_owned();
        async move {
            let _place = place.context("a member has as many runs as `max_jobs_per_member` allows")?;
            run(&agent, &call.peer, connection).await
        }
    });
}

async fn run(agent: &Agent, peer: &Peer, connection: UnixStream) -> Result<()> {
    let cgroup = cgroup::of_process(peer.pid)?;
    ensure!(peer.is_alive(), "the process that connected is gone");
    let policy_dir = std::path::absolute(&agent.config.policy_dir)?;
    let member = Member { uid: peer.uid, gid: peer.gid, groups: peer.groups.clone(), cgroup, policy_dir };
    // In a process group of its own, it outlives the agent.
    let mut child = Command::new("/proc/self/exe")
        .arg0("evalguard")
        .args(["run-for", &serde_json::to_string(&member)?])
        .env("EVALGUARD_STATE_DIR", agent.state.path())
        .current_dir("/")
        .process_group(0)
        .stdin(OwnedFd::from(connection))
        .stdout(Stdio::null())
        .spawn()?;
    child.wait().await?;
    Ok(())
}
