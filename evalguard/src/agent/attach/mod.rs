//! Guarding a cgroup that something else made.

mod inspect;
pub mod setuid;
pub mod tasks;
mod view;
mod watch;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use self::inspect::{Findings, OwnFile};
use self::tasks::{Census, Namespaces};
use super::escape::USER_NAMESPACES;
use super::jobs::Answer;
use super::policies::Choice;
use super::{Access, Agent, Api, Call, Peer, Refusal, escape, runs};
use crate::job::{self, JobSpec, SeatSpec};
use crate::policy::Check;
use crate::record::{Ending, Source};
use crate::secrets;
use crate::state::Id;
use crate::sys::cgroup::{self, Cgroup};
use crate::sys::userns;

const MAX_LABELS: usize = 32;
const MAX_LABEL_BYTES: usize = 512;
/// A job's files may be on a file system that never answers.
const INSPECTION_TIME: Duration = Duration::from_secs(20);

/// The body of `POST /v1/jobs`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attach {
    pub cgroup: Option<PathBuf>,
    pub pid: Option<u32>,
    pub policy: Choice,
    pub check: Option<Check>,
    pub job: Option<Id>,
    pub run: Option<Id>,
    pub log: Option<PathBuf>,
    pub netns: Option<PathBuf>,
    /// The text of a resolv.conf.
    pub resolv_conf: Option<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

pub(super) fn serve(agent: &Arc<Agent>, api: &mut Api) {
    let underway = Underway::default();
    let handler = agent.handler(move |agent, call| attach(agent, call, underway.clone()));
    api.route(Method::POST, "/v1/jobs", Access::Member, handler);
    agent.spawn("watch", watch::attached_jobs(Arc::clone(agent)));
}

/// A cgroup's name, from either its path in the file system or that name itself.
pub fn cgroup_name(path: &Path) -> PathBuf {
    let found = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    // `ip netns exec` hides the hierarchy, so PID 1's mounts count too.
    let mounts = ["self", "1"].into_iter().flat_map(crate::sys::mounts::cgroup2);
    let mut names = mounts.filter_map(|mount| Some(mount.root.join(found.strip_prefix(&mount.point).ok()?)));
    names.next().unwrap_or_else(|| Path::new("/").join(path)).components().collect()
}

async fn attach(agent: Arc<Agent>, call: Call, underway: Underway) -> Result<Answer> {
    let request: Attach = call.json()?;
    let name = target(&request, &call.peer)?;
    let turn = underway.enter(&agent, &name, &call.peer)?;
    let planning = {
        let (agent, peer) = (Arc::clone(&agent), Arc::clone(&call.peer));
        // An inspection that hangs keeps its turn, so it cannot be piled up.
        spawn_blocking(move || Plan::new(&agent, &peer, &name, request).map(|plan| (plan, turn)))
    };
    let plan = tokio::time::timeout(INSPECTION_TIME, planning).await;
    let (Plan { spec, seat, warnings }, _turn) =
        plan.context("the job's processes and files did not answer in time")???;

    if let Some(run) = &spec.run {
        runs::claim(agent.state(), run, call.peer.uid)?;
    }
    let job = agent.supervisor().start(spec).await?;
    if let Err(error) = job.cover(seat).await {
        let _ = job.end(Ending::Failed, None).await;
        return Err(error);
    }
    tracing::info!("job {}: attached by user {}", job.id(), call.peer.uid);
    Ok(Answer { status: job.status(), ended: false, warnings })
}

/// The name of the cgroup that a request asks for.
fn target(request: &Attach, peer: &Peer) -> Result<PathBuf> {
    if !peer.is_root() && (request.log.is_some() || request.netns.is_some() || request.resolv_conf.is_some())
    {
        return Err(Refusal::forbidden("only root may choose a log path, a network namespace or a resolver"));
    }
    for path in [&request.log, &request.netns].into_iter().flatten() {
        ensure!(path.is_absolute(), "the path {path:?} is not absolute");
    }
    ensure!(
        request.labels.len() <= MAX_LABELS
            && request.labels.iter().all(|(key, value)| key.len() + value.len() <= MAX_LABEL_BYTES),
        "a job takes at most {MAX_LABELS} labels, of {MAX_LABEL_BYTES} bytes each"
    );
    match (&request.cgroup, request.pid) {
        (Some(path), None) => Ok(cgroup_name(path)),
        (None, Some(pid)) => {
            ensure!(
                Namespaces::of(peer.pid)?.pid == Namespaces::of("self")?.pid,
                "your process ids are not the agent's, since you are in another PID namespace: use --cgroup"
            );
            cgroup::of_process(pid)
        }
        _ => bail!("give either `cgroup` or `pid`"),
    }
}

/// A job that has passed every check.
struct Plan {
    spec: JobSpec,
    seat: SeatSpec,
    warnings: Vec<String>,
}

impl Plan {
    fn new(agent: &Agent, peer: &Peer, name: &Path, request: Attach) -> Result<Self> {
        let cgroup = open(agent, peer, name)?;
        let policy = request.policy.resolve(&agent.config().policy_dir, request.check, peer)?;
        if let Some(refusal) = policy.needs_ca {
            bail!(refusal);
        }
        let id = request.job.unwrap_or_else(Id::generate);
        agent.catch_up();
        runs::claim_job(agent.state(), &id, peer.uid)?;
        // An exact census may freeze the job for a moment, which is not for a stranger to cause.
        if !peer.is_root() {
            ensure_own(peer, &cgroup, &Census::rough(&cgroup)?)?;
        }
        let census = Census::exact(&cgroup)?;
        ensure_own(peer, &cgroup, &census)?;
        let mut findings = inspect::inspect(&cgroup, &census)?;

        let mut spec = JobSpec::new(id, Source::Attach, policy.resolved);
        findings.escapes.extend(inspect::several_networks(&census));
        spec.tolerated = escape::judge(std::mem::take(&mut findings.escapes), &spec.policy)?;
        let mut warnings = policy.warnings;
        if let Some(socket) = findings.resolver_socket {
            spec.tolerated.push("resolver-socket".into());
            warnings.push(format!(
                "warning: the job can ask the node's resolver at {socket} for any name, unseen; \
                 hide that socket from it (`InaccessiblePaths=`)"
            ));
        }
        if request.resolv_conf.is_none() && matches!(findings.resolv_conf, Some(OwnFile::Doubtful)) {
            warnings.push(
                "warning: the job could have written its /etc/resolv.conf, so its look-ups go to the \
                 node's resolvers; name others with --resolv-conf"
                    .into(),
            );
        }
        let mut seat = seat(&cgroup, &census, findings);
        if let (Some(chosen), Some(standing)) = (&request.netns, census.standings.keys().next()) {
            let found = fs::metadata(chosen).with_context(|| format!("cannot read {chosen:?}"))?;
            ensure!(
                found.ino() == standing.namespaces.net,
                "the job is not in the network namespace {chosen:?}"
            );
        }
        if userns::reach_the_node() && !userns::are_turned_off() {
            if !spec.policy.tolerates(USER_NAMESPACES) {
                seat.forbid_user_namespaces = true;
            } else if !spec.tolerated.iter().any(|name| name == USER_NAMESPACES) {
                spec.tolerated.push(USER_NAMESPACES.into());
            }
        }
        seat.netns = request.netns.or(seat.netns);
        seat.resolv_conf = request.resolv_conf.or(seat.resolv_conf);

        spec.labels = request.labels;
        if let Some(program) = census.processes.first().and_then(|&process| inspect::program(process)) {
            spec.labels.entry("command".into()).or_insert_with(|| secrets::redact(&program).into_owned());
        }
        spec.accepted = secrets::accepted_values(&spec.policy, environment(&census, &spec));
        spec.late = !census.processes.is_empty();
        (spec.run, spec.log, spec.owner) = (request.run, request.log, peer.uid);
        (spec.policy_name, spec.policy_files) = (policy.name, policy.files);
        Ok(Self { spec, seat, warnings })
    }
}

/// Opens a cgroup, unless guarding it would cut off more than a job, or guard something twice.
fn open(agent: &Agent, peer: &Peer, name: &Path) -> Result<Cgroup> {
    const FIX: &str = "start the job in a cgroup of its own, with `systemd-run` for one, and attach to that";
    ensure!(name != "/", "that is the root cgroup, which holds the whole node: {FIX}");
    let cgroup = Cgroup::open(name).ok().filter(Cgroup::exists).with_context(|| {
        format!(
            "there is no cgroup {name:?} in the cgroup2 hierarchy: see the `0::` line of /proc/PID/cgroup"
        )
    })?;
    let holds = |pid| cgroup::of_process(pid).is_ok_and(|found| found.starts_with(name));
    ensure!(!holds(std::process::id()), "the cgroup {name:?} holds the agent itself: {FIX}");
    ensure!(
        !holds(peer.pid) && !tasks::ancestors(peer.pid).any(holds),
        "the cgroup {name:?} holds your own login, which would lose its network: {FIX}"
    );
    ensure!(
        fs::read_to_string(cgroup.path().join("cgroup.type"))?.trim() != "threaded",
        "the cgroup {name:?} holds threads and not whole processes: attach to its parent"
    );
    let mut below = cgroup
        .subtree()
        .into_iter()
        .skip(1)
        .flat_map(|path| Some(name.join(path.strip_prefix(cgroup.path()).ok()?)));
    // A cgroup below may be removed at any moment.
    if !job::is_guarded(name)? && !below.any(|name| job::is_guarded(&name).unwrap_or(false)) {
        return Ok(cgroup);
    }
    let by = match job::job_around(agent.state(), name)? {
        Some(id) if peer.is_root() => {
            format!("the job {id}: change that with `policy apply`, or `detach` it first")
        }
        Some(_) => "a job: change that with `policy apply`, or `detach` it first".into(),
        None => "another installation, or a job that has failed: use a new cgroup".into(),
    };
    Err(Refusal::conflict(format!(
        "the cgroup {name:?}, or one above or below it, is already guarded by {by}"
    )))
}

/// A member may guard, and so freeze or kill, only what is that member's.
fn ensure_own(peer: &Peer, cgroup: &Cgroup, Census { standings, .. }: &Census) -> Result<()> {
    let own = standings.keys().all(|standing| standing.uids.iter().all(|&uid| uid == peer.uid));
    if peer.is_root() || (own && (!standings.is_empty() || fs::metadata(cgroup.path())?.uid() == peer.uid)) {
        return Ok(());
    }
    Err(Refusal::forbidden(
        "only root may attach to a cgroup that is not yours, or that holds others' processes",
    ))
}

fn seat(cgroup: &Cgroup, census: &Census, findings: Findings) -> SeatSpec {
    let trusted = |file| match file {
        Some(OwnFile::Trusted(text)) => Some(text),
        _ => None,
    };
    let ours = Namespaces::of("self").ok().map(|agent| agent.net);
    let elsewhere = census.standings.iter().filter(|(standing, _)| Some(standing.namespaces.net) != ours);
    SeatSpec {
        cgroup: cgroup.name().to_owned(),
        netns: elsewhere
            .map(|(_, thread)| thread)
            .min()
            .map(|thread| format!("/proc/{thread}/ns/net").into()),
        resolv_conf: trusted(findings.resolv_conf),
        hosts: trusted(findings.hosts).unwrap_or_default(),
        ..SeatSpec::default()
    }
}

/// The variables that the job's first process started with, if the policy has a use for them.
fn environment(census: &Census, spec: &JobSpec) -> Vec<(String, String)> {
    let first = census.processes.first().filter(|_| !spec.policy.env.accept.is_empty());
    let bytes =
        first.and_then(|process| fs::read(format!("/proc/{process}/environ")).ok()).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.split('\0')
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

/// The cgroups that are being attached to at this moment, and by whom.
#[derive(Clone, Default)]
struct Underway(Arc<Mutex<BTreeMap<PathBuf, u32>>>);

struct Turn(Underway, PathBuf);

impl Underway {
    fn enter(&self, agent: &Agent, name: &Path, peer: &Peer) -> Result<Turn> {
        let mut underway = self.0.lock();
        if underway.keys().any(|other| other.starts_with(name) || name.starts_with(other)) {
            return Err(Refusal::conflict(format!(
                "the cgroup {name:?}, or one above or below it, is being attached to"
            )));
        }
        if !peer.is_root() {
            let live = agent.supervisor().jobs().iter().filter(|job| job.spec().owner == peer.uid).count();
            let most = agent.config().max_jobs_per_member;
            if live + underway.values().filter(|&&uid| uid == peer.uid).count() >= most {
                return Err(Refusal::with(
                    StatusCode::TOO_MANY_REQUESTS,
                    format!("you have {most} jobs, the most that a member may"),
                ));
            }
        }
        underway.insert(name.to_owned(), peer.uid);
        Ok(Turn(self.clone(), name.to_owned()))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
