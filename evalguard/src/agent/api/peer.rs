//! The caller of the API, and whether it may call at all.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use tokio::net::UnixStream;

use super::Refusal;
use crate::job;
use crate::sys::{cgroup, peer};

/// The process that made a connection, with the credentials that it had then.
#[derive(Debug)]
pub struct Peer {
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pidfd: OwnedFd,
}

impl Peer {
    pub(super) fn of(stream: &UnixStream) -> Result<Self> {
        let credentials = stream.peer_cred()?;
        let pid = credentials.pid().filter(|&pid| pid > 0).map(i32::cast_unsigned);
        let pid = pid.context("the caller is outside the agent's PID namespace")?;
        Ok(Self {
            pid,
            uid: credentials.uid(),
            gid: credentials.gid(),
            groups: peer::groups(stream.as_fd())?,
            pidfd: peer::process(stream.as_fd(), pid).context("the process that connected is gone")?,
        })
    }

    pub fn is_root(&self) -> bool {
        self.uid == 0
    }

    /// Whether the caller may see and change a job of this owner.
    pub fn may_see(&self, owner: u32) -> bool {
        self.is_root() || self.uid == owner
    }

    /// Whether the process still runs. If so, all that was read under `/proc/PID` was about it.
    pub fn is_alive(&self) -> bool {
        peer::is_alive(&self.pidfd)
    }

    /// Refuses all but root and the members of `group`, and those too while they are guarded.
    pub(super) fn admit(&self, group: Option<u32>) -> Result<()> {
        let member = group.is_some_and(|group| self.gid == group || self.groups.contains(&group));
        if !self.is_root() && !member {
            return Err(Refusal::forbidden("only root and members of the agent's group may use the agent"));
        }
        // The order matters: the cgroup is this process's only if it is still alive afterwards.
        let guarded = cgroup::of_process(self.pid).and_then(|cgroup| job::is_guarded(&cgroup));
        match guarded {
            _ if !self.is_alive() => Err(Refusal::forbidden("the process that connected is gone")),
            Ok(false) => Ok(()),
            Ok(true) => Err(Refusal::forbidden("a guarded job may not use the agent")),
            Err(error) => Err(Refusal::forbidden(format!("cannot tell if the caller is guarded: {error:#}"))),
        }
    }
}
