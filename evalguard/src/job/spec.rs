//! What the callers of `job` say about a job, and what they hear back.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::policy::{Budget, HostName, Policy};
use crate::record::{Attempt, Counters, Source, Trip};
use crate::state::Id;

/// A job to be guarded. Kept in the state directory for as long as the job lives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub id: Id,
    pub run: Option<Id>,
    pub source: Source,
    pub policy: Arc<Policy>,
    /// The policy's name in the policy directory, if it came from there.
    pub policy_name: Option<String>,
    /// The files that the policy was read from.
    pub policy_files: Vec<PathBuf>,
    /// Where the log goes. Once the job has started, where it is.
    pub log: Option<PathBuf>,
    /// The user who may see and change the job, besides root.
    pub owner: u32,
    pub labels: BTreeMap<String, String>,
    /// Ways of escape that the job has and its policy tolerates.
    pub tolerated: Vec<String>,
    /// The job had processes before it was guarded.
    pub late: bool,
    /// The values of the job's variables that `[env] accept` names.
    pub accepted: Vec<String>,
    /// The job outlives its last cgroup, and waits for another or for `end`.
    pub outlives_cgroups: bool,
    /// Where `from_env` looks after evalguard's own environment. Never stored.
    #[serde(skip)]
    pub caller_env: BTreeMap<String, String>,
}

impl JobSpec {
    pub fn new(id: Id, source: Source, policy: Policy) -> Self {
        Self {
            id,
            run: None,
            source,
            policy: Arc::new(policy),
            policy_name: None,
            policy_files: Vec::new(),
            log: None,
            owner: 0,
            labels: BTreeMap::new(),
            tolerated: Vec::new(),
            late: false,
            accepted: Vec::new(),
            outlives_cgroups: false,
            caller_env: BTreeMap::new(),
        }
    }
}

/// One cgroup of a job, with the network namespace that its processes use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SeatSpec {
    /// From the root of the cgroup2 hierarchy, as in the `0::` line of `/proc/PID/cgroup`.
    pub cgroup: PathBuf,
    /// Such as `/proc/PID/ns/net`. `None` is the supervisor's own. After a restart, the namespace
    /// is found again by its identity: here, or through a process of the cgroup.
    pub netns: Option<PathBuf>,
    /// The job's resolver configuration, from a source that the job cannot write: its search list,
    /// and the servers that evalguard asks. `None` is the system's.
    pub resolv_conf: Option<String>,
    /// More lines for the system's hosts file, from a source that the job cannot write.
    pub hosts: String,
    /// TCP ports that accept connections from outside: published and probe ports.
    pub listen: Vec<u16>,
    /// The seat's addresses, which the job's other seats may reach.
    pub addresses: Vec<IpAddr>,
    /// The names by which the job's seats find those addresses.
    pub names: Vec<HostName>,
    /// Nothing else keeps its processes from making user namespaces, and here they must not.
    pub forbid_user_namespaces: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Enforcing,
    Observing,
    Tripped,
    Unguarded,
}

/// One element of `status --json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub job: Id,
    pub state: State,
    /// The first of the job's cgroups, as a path in the file system.
    pub cgroup: PathBuf,
    #[serde(flatten)]
    pub counters: Counters,
    pub run: Option<Id>,
    pub source: Source,
    pub owner: u32,
    pub budget: Budget,
    pub elapsed_ms: u64,
    pub trip: Option<Trip>,
    pub log: Option<PathBuf>,
    pub labels: BTreeMap<String, String>,
    pub tolerated: Vec<String>,
    /// False while no process answers the job's DNS and writes its log. It is still restricted.
    pub supervised: bool,
}

/// Something that happened to a job, for those who listen.
#[derive(Clone, Debug)]
pub enum News {
    /// The job's first denial.
    FirstDenial(Id, Box<Attempt>),
    Tripped(Id, Trip),
    /// The log is closed and all is freed.
    Ended(Box<Status>),
}
