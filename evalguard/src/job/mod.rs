//! One job's life, the same for `run`, `attach`, Docker and Kubernetes.

mod spec;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::broadcast;

pub use spec::*;

use crate::policy::Policy;
use crate::record::{Attempt, Ending};
use crate::state::{Id, StateDir};
use crate::sys::cgroup::Cgroup;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The installation's one agent. It takes up the jobs of the agent before it.
    Agent,
    /// One `run`, with one job. If it dies, the next supervisor to start kills that job.
    Run,
}

/// A process that guards jobs: the loaded kernel programs, the log writer and the gateway.
pub struct Supervisor {}

impl Supervisor {
    pub async fn open(_state: &StateDir, _role: Role) -> Result<Arc<Self>> {
        todo!()
    }

    /// A directory of this supervisor's own, which goes when it does. A `run` serves the API on
    /// `api.sock` in it.
    pub fn directory(&self) -> &Path {
        todo!()
    }

    /// Opens the job's log and budgets. Nothing is guarded until [`Job::cover`].
    pub async fn start(self: &Arc<Self>, _spec: JobSpec) -> Result<Arc<Job>> {
        todo!()
    }

    pub fn job(&self, _id: &Id) -> Option<Arc<Job>> {
        todo!()
    }

    pub fn jobs(&self) -> Vec<Arc<Job>> {
        todo!()
    }

    pub fn news(&self) -> broadcast::Receiver<News> {
        todo!()
    }

    /// Stops supervising. Jobs that remain stay restricted, for the next agent to take up.
    pub async fn stop(&self) -> Result<()> {
        todo!()
    }
}

/// Every job of the installation, whoever supervises it, read from the kernel. Needs root.
pub fn survey(_state: &StateDir) -> Result<Vec<Status>> {
    todo!()
}

/// The directory of the live supervisor of a job.
pub fn supervisor_of(_state: &StateDir, _id: &Id) -> Result<Option<PathBuf>> {
    todo!()
}

/// The job of this installation, if any, whose cgroup is `cgroup`, above it or below it.
pub fn job_around(_state: &StateDir, _cgroup: &Path) -> Result<Option<Id>> {
    todo!()
}

/// Whether any installation guards this cgroup, itself or through an ancestor.
pub fn is_guarded(_cgroup: &Path) -> Result<bool> {
    todo!()
}

pub struct Job {}

impl Job {
    pub fn id(&self) -> &Id {
        todo!()
    }

    pub fn spec(&self) -> Arc<JobSpec> {
        todo!()
    }

    pub fn seats(&self) -> Vec<SeatSpec> {
        todo!()
    }

    /// Guards a cgroup as part of this job, and returns once a canary has shown that enforcement
    /// holds. Sockets that it already holds are judged, and cut if forbidden. When the cgroup goes
    /// away its seat is freed, and the last seat ends the job unless it `outlives_cgroups`.
    /// Covering a cgroup again replaces its seat, with no moment unguarded.
    pub async fn cover(self: &Arc<Self>, _seat: SeatSpec) -> Result<()> {
        todo!()
    }

    /// Makes a new cgroup under `parent` and covers it. It is the job's own: when the job ends, or
    /// is found orphaned, its processes are killed and it is removed. `seat.cgroup` is ignored.
    pub async fn enclose(self: &Arc<Self>, _parent: &Path, _seat: SeatSpec) -> Result<Arc<Cgroup>> {
        todo!()
    }

    /// Swaps the policy in one step, and cuts what the new one forbids. Counters carry on.
    pub async fn apply(self: &Arc<Self>, _policy: Policy, _name: Option<String>) -> Result<()> {
        todo!()
    }

    /// Lets the gateway pass more values of variables that `[env] accept` names.
    pub fn accept(&self, _values: Vec<String>) -> Result<()> {
        todo!()
    }

    /// Notes a way of escape that the policy tolerates, found after the job started.
    pub fn tolerate(&self, _escape: String) -> Result<()> {
        todo!()
    }

    /// The variables that hold the job's minted tokens.
    pub fn tokens(&self) -> Vec<(String, String)> {
        todo!()
    }

    /// Logs an attempt that something other than the kernel hooks judged.
    pub fn record(&self, _attempt: Attempt, _count: u64) {
        todo!()
    }

    pub fn status(&self) -> Status {
        todo!()
    }

    /// Closes the log and frees everything. Only `Ending::Detached` lifts enforcement: after any
    /// other, a cgroup that still exists is left with no network.
    pub async fn end(self: &Arc<Self>, _ending: Ending, _status: Option<u8>) -> Result<Status> {
        todo!()
    }
}
