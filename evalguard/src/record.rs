//! What a log says. `audit` writes and verifies these; `report` reads them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use evalguard_common::Reason;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::policy::{Check, OnTrip, Policy};
use crate::state::Id;

/// One line of a log, as read.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub time: Timestamp,
    pub job: Id,
    pub event: Event,
}

/// A record, without the fields that chain it: `seq`, `time`, `job` and `prev`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    Start(Start),
    Policy {
        policy: Arc<Policy>,
        digest: String,
    },
    Allow(Counted),
    Deny(Counted),
    Trip(Trip),
    /// Attempts that happened and could not be recorded one by one.
    Lost {
        count: u64,
    },
    /// The job's supervisor was away, and this is its first record since.
    Gap {
        cause: String,
    },
    /// Bytes exchanged with one host, or one range, since its last `usage` record.
    Usage {
        host: String,
        sent: u64,
        received: u64,
    },
    /// Something a reader should know that is neither an allow nor a denial.
    Notice {
        message: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        host: Option<String>,
    },
    End(End),
    /// A signature over all that came before. Only the writer makes these.
    Checkpoint,
    /// The writer died in the middle of a write. Only the writer makes these, when it resumes.
    Torn(Torn),
    /// A kind of record that a later release added.
    #[serde(other)]
    Unknown,
}

impl Event {
    /// The record's `event`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Start(_) => "start",
            Self::Policy { .. } => "policy",
            Self::Allow(_) => "allow",
            Self::Deny(_) => "deny",
            Self::Trip(_) => "trip",
            Self::Lost { .. } => "lost",
            Self::Gap { .. } => "gap",
            Self::Usage { .. } => "usage",
            Self::Notice { .. } => "notice",
            Self::End(_) => "end",
            Self::Checkpoint => "checkpoint",
            Self::Torn(_) => "torn",
            Self::Unknown => "unknown",
        }
    }
}

/// What a resumed log held after its last signature. The signatures that follow do not vouch for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Torn {
    /// Complete records.
    pub unsigned: u64,
    /// The length of the incomplete line just before this record, or 0.
    pub bytes: u64,
    /// The hash of the last complete record.
    pub after: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub policy: Arc<Policy>,
    pub digest: String,
    pub source: Source,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Id>,
    /// The node's host name.
    pub node: String,
    /// The version of evalguard.
    pub version: String,
    /// What the job is: its program, container, Compose project, namespace or pod.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Ways of escape that the job has and its policy tolerates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerated: Vec<String>,
    /// The job had processes before it was guarded.
    #[serde(default, skip_serializing_if = "is_false")]
    pub late: bool,
}

/// Where a job's cgroup came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Run,
    Attach,
    Docker,
    Kubernetes,
}

/// An attempt, and how often it was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Counted {
    pub count: u64,
    #[serde(flatten)]
    pub attempt: Attempt,
    /// When the last of them was made. The record's `time` is the first's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last: Option<Timestamp>,
    /// The job flooded its log, so these attempts were folded with fields left out.
    #[serde(default, skip_serializing_if = "is_false")]
    pub reduced: bool,
}

/// One thing that a job tried: a denial if it has a `reason`. Its text is the job's, and hostile.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Attempt {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// `tcp`, `udp`, `dns` for a look-up, or a refused kind of socket such as `icmp`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// Without the query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The check that an allowed attempt passed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<Check>,
    /// More on the cause, in evalguard's own words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// A connection to the job, from `address`, to the job's `port`.
    #[serde(skip_serializing_if = "is_false")]
    pub inbound: bool,
    /// The host is not listed, and passed under `--observe` or `open_web`.
    #[serde(skip_serializing_if = "is_false")]
    pub unlisted: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trip {
    /// `connects`, `requests`, `sent`, `received`, `denials`, `duration`, or `log` when the log
    /// could not be written.
    pub budget: String,
    /// In the budget's unit: a count, bytes, or seconds.
    pub limit: u64,
    /// It was the run's shared budget.
    #[serde(default, skip_serializing_if = "is_false")]
    pub run: bool,
    pub action: OnTrip,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counters {
    pub connects: u64,
    pub requests: u64,
    pub denials: u64,
    pub sent: u64,
    pub received: u64,
    pub lost: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    #[serde(flatten)]
    pub counters: Counters,
    pub ending: Ending,
    /// The command's exit status, under `run`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ending {
    /// The job's processes are gone.
    Finished,
    /// Enforcement was lifted from a job that may still run.
    Detached,
    /// Its `run` died, and a later start killed it.
    Orphaned,
    /// It could not be guarded, so it never started.
    Failed,
}

/// Escapes all but printable ASCII in the JSON that starts at `from`. JSON allows raw characters
/// that terminals obey, and others that some tools take for the end of a line.
pub fn make_ascii(json: &mut Vec<u8>, from: usize) {
    if json[from..].iter().fold(0, |most, &byte| byte.max(most)) < 0x7f {
        return;
    }
    let raw = json.split_off(from);
    for unit in String::from_utf8_lossy(&raw).encode_utf16() {
        match unit {
            ..0x7f => json.push(unit as u8),
            _ => json.extend(format!("\\u{unit:04x}").bytes()),
        }
    }
}

fn is_false(flag: &bool) -> bool {
    !flag
}
