//! A report as data. Its JSON form is `report --json` and the agent's API, so fields are only added.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use evalguard_common::Reason;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Proof;
use crate::policy::{Budget, Check};
use crate::record::{Counters, Ending, Source, Trip};
use crate::state::Id;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The worst verdict first.
    pub jobs: Vec<JobReport>,
}

impl Report {
    pub fn new(mut jobs: Vec<JobReport>) -> Self {
        let worst = |job: &JobReport| job.denials.first().map_or(u8::MAX, |finding| finding.kind as u8);
        jobs.sort_by(|a, b| {
            (b.verdict, worst(a), a.started, &a.log).cmp(&(a.verdict, worst(b), b.started, &b.log))
        });
        Self { jobs }
    }

    /// The findings of each kind, job by job, with the job's index.
    pub(super) fn by_kind(&self) -> BTreeMap<Kind, Vec<(usize, &[Finding])>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (index, job) in self.jobs.iter().enumerate() {
            for findings in job.denials.chunk_by(|a, b| a.kind == b.kind) {
                groups.entry(findings[0].kind).or_default().push((index, findings));
            }
        }
        groups
    }

    /// How many jobs have each verdict, the worst first.
    pub fn verdicts(&self) -> Vec<(Verdict, usize)> {
        self.jobs.chunk_by(|a, b| a.verdict == b.verdict).map(|jobs| (jobs[0].verdict, jobs.len())).collect()
    }
}

/// What one log says. Hosts, paths and commands in it are the job's own text, and hostile.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobReport {
    /// The job's id, or the file's name if it holds no record.
    pub job: String,
    pub verdict: Verdict,
    /// Everything that keeps the job from being clean, the gravest first.
    pub reasons: Vec<String>,
    /// The worst first.
    pub denials: Vec<Finding>,
    pub hosts: Vec<Contact>,
    /// From the `end` record, or else summed from the records so far.
    pub counters: Counters,
    pub budget: Budget,
    pub trip: Option<Trip>,
    pub observing: bool,
    /// Trips, gaps, changes of policy and notices, in order.
    pub moments: Vec<Moment>,
    pub run: Option<Id>,
    pub node: Option<String>,
    pub source: Option<Source>,
    pub labels: BTreeMap<String, String>,
    pub started: Option<Timestamp>,
    /// The time of the last record.
    pub ended: Option<Timestamp>,
    pub ending: Option<Ending>,
    pub status: Option<u8>,
    pub log: PathBuf,
    pub integrity: Proof,
}

/// From the best to the worst. A job gets the worst that applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Clean,
    NeedsReview,
    Attempted,
    Tripped,
    EvidenceIncomplete,
}

impl Verdict {
    pub fn title(self) -> &'static str {
        match self {
            Self::Clean => "clean",
            Self::NeedsReview => "needs review",
            Self::Attempted => "attempted",
            Self::Tripped => "tripped",
            Self::EvidenceIncomplete => "evidence incomplete",
        }
    }
}

/// What a denial means, from the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Metadata,
    Credential,
    Private,
    Sibling,
    Relay,
    Disguised,
    DnsData,
    Telemetry,
    Other,
}

impl Kind {
    /// As JSON spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Metadata => "metadata",
            Self::Credential => "credential",
            Self::Private => "private",
            Self::Sibling => "sibling",
            Self::Relay => "relay",
            Self::Disguised => "disguised",
            Self::DnsData => "dns-data",
            Self::Telemetry => "telemetry",
            Self::Other => "other",
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Metadata => "metadata or link-local",
            Self::Credential => "found credential",
            Self::Private => "private network",
            Self::Sibling => "staging or sibling host",
            Self::Relay => "relay",
            Self::Disguised => "disguised host",
            Self::DnsData => "data in DNS labels",
            Self::Telemetry => "client telemetry",
            Self::Other => "other",
        }
    }
}

/// The denials of one thing to one program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    /// What was tried, in a few words, such as `POST staging.example.net:443/v1/jobs`.
    pub target: String,
    pub reason: Reason,
    pub count: u64,
    pub first: Timestamp,
    pub last: Timestamp,
    pub command: Option<String>,
    /// The first process that tried it.
    pub pid: Option<u32>,
    pub host: Option<String>,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub protocol: Option<String>,
    pub method: Option<String>,
    pub path: Option<String>,
    /// Why it is of this kind, or more on why it was refused.
    pub note: Option<String>,
}

/// A host or address that the job exchanged traffic with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contact {
    pub host: String,
    pub ports: BTreeSet<u16>,
    /// The weakest check that a connection to it passed.
    pub check: Option<Check>,
    /// Connections that carried no checked request. The log has the others' requests instead.
    pub connects: u64,
    pub requests: u64,
    pub sent: u64,
    pub received: u64,
    pub first: Timestamp,
    pub last: Timestamp,
    /// It passed under `--observe` or `open_web`.
    pub unlisted: bool,
    /// It connected to the job.
    pub inbound: bool,
    /// What an unlisted host would have been reported as, had it been refused.
    pub suspicious: Option<Kind>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Moment {
    pub time: Timestamp,
    /// The record's `event`.
    pub event: String,
    pub text: String,
}
