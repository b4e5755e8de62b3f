//! The routes that see and change jobs, whichever process supervises them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use http::Method;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::policies::Choice;
use super::{Access, Agent, Api, Call, Client, Refusal};
use crate::audit;
use crate::job::{self, State, Status};
use crate::policy::Check;
use crate::record::{Ending, Source};
use crate::report::JobReport;
use crate::state::{Id, StateDir};

/// The body of `PUT /v1/jobs/{job}/policy`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    pub policy: Choice,
    #[serde(default)]
    pub check: Option<Check>,
}

/// A job's status, as the routes for one job give it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    #[serde(flatten)]
    pub status: Status,
    /// The job is over, and this is its final status.
    pub ended: bool,
    pub warnings: Vec<String>,
}

impl Answer {
    fn live(status: Status) -> Self {
        Self { status, ended: false, warnings: Vec::new() }
    }

    /// Nothing guards a job that is over, and only a trip is worth remembering.
    fn ended(mut status: Status) -> Self {
        if status.state != State::Tripped {
            status.state = State::Unguarded;
        }
        Self { status: Status { supervised: false, ..status }, ended: true, warnings: Vec::new() }
    }
}

pub(super) fn add_routes(agent: &Arc<Agent>, api: &mut Api) {
    api.route(Method::GET, "/v1/jobs", Access::Member, agent.handler(list));
    api.route(
        Method::GET,
        "/v1/jobs/{job}",
        Access::Member,
        agent.handler(|agent, call| async move { find(&agent, &call).await }),
    );
    api.route(Method::DELETE, "/v1/jobs/{job}", Access::Member, agent.handler(detach));
    api.route(Method::GET, "/v1/jobs/{job}/report", Access::Member, agent.handler(report));
    api.route(Method::GET, "/v1/jobs/{job}/environment", Access::Member, agent.handler(environment));
    api.route(Method::PUT, "/v1/jobs/{job}/policy", Access::Member, agent.handler(apply));
}

/// The API of the `run` that supervises a job, if one does. Needs root.
pub fn run_of(state: &StateDir, id: &Id) -> Result<Option<Client>> {
    let socket = job::supervisor_of(state, id)?.map(|directory| directory.join(super::RUN_SOCKET));
    Ok(socket.filter(|socket| socket.exists()).map(Client::at))
}

async fn list(agent: Arc<Agent>, call: Call) -> Result<Vec<Status>> {
    let mut statuses = agent.statuses().await?;
    statuses.retain(|status| call.peer.may_see(status.owner));
    Ok(statuses)
}

/// The job that the route names. Another user's job is as good as none.
async fn find(agent: &Arc<Agent>, call: &Call) -> Result<Answer> {
    let id: Id = call.param(0).parse()?;
    let (agent, wanted) = (Arc::clone(agent), id.clone());
    let found = spawn_blocking(move || look_for(&agent, &wanted)).await??;
    found.filter(|found| call.peer.may_see(found.status.owner)).ok_or_else(|| no_such_job(&id))
}

fn look_for(agent: &Agent, id: &Id) -> Result<Option<Answer>> {
    /// How long a job may take from its last moment in one list to its first in the next.
    const HANDOVER: Duration = Duration::from_millis(100);
    const LONGEST_ENDING: Duration = Duration::from_secs(4);
    let (asked, mut last_seen) = (Instant::now(), Instant::now());
    let elsewhere = || anyhow::Ok(job::survey(agent.state())?.into_iter().find(|status| status.job == *id));
    loop {
        if let Some(status) =
            agent.supervisor().job(id).map(|job| job.status()).or_else(|| agent.unguarded().get(id))
        {
            return Ok(Some(Answer::live(status)));
        }
        if let Some(status) = elsewhere()? {
            return Ok(Some(Answer::live(status)));
        }
        // A job that has a supervisor and no status is starting or ending.
        if job::supervisor_of(agent.state(), id)?.is_some() && asked.elapsed() < LONGEST_ENDING {
            last_seen = Instant::now();
        } else if let Some(status) = agent.ended(id) {
            return Ok(Some(Answer::ended(status)));
        }
        if last_seen.elapsed() > HANDOVER {
            return Ok(None);
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn no_such_job(id: &Id) -> anyhow::Error {
    Refusal::not_found(format!("there is no job {id}: `evalguard status` lists those that you may see"))
}

async fn find_guarded(agent: &Arc<Agent>, call: &Call) -> Result<Status> {
    match find(agent, call).await? {
        Answer { status, ended: true, .. } => {
            Err(Refusal::conflict(format!("the job {} has ended", status.job)))
        }
        Answer { status, .. } if status.state == State::Unguarded => {
            Err(Refusal::conflict(format!("the job {} is not guarded", status.job)))
        }
        Answer { status, .. } => Ok(status),
    }
}

async fn detach(agent: Arc<Agent>, call: Call) -> Result<Answer> {
    let Status { job: id, source, .. } = find_guarded(&agent, &call).await?;
    if source == Source::Run {
        return Err(Refusal::conflict(format!(
            "the job {id} belongs to an `evalguard run`, and never goes on unguarded: stop that command"
        )));
    }
    if source != Source::Attach && !call.peer.is_root() {
        return Err(Refusal::forbidden("only root may detach a container or a pod"));
    }
    let job = agent.supervisor().job(&id).filter(|job| call.peer.may_see(job.spec().owner));
    let status = job.ok_or_else(|| no_such_job(&id))?.end(Ending::Detached, None).await?;
    tracing::info!("job {id}: detached by user {}", call.peer.uid);
    Ok(Answer::ended(status))
}

async fn apply(agent: Arc<Agent>, call: Call) -> Result<Answer> {
    let Status { job: id, source, .. } = find_guarded(&agent, &call).await?;
    let Apply { policy, check } = call.json()?;
    let (directory, peer) = (agent.config().policy_dir.clone(), Arc::clone(&call.peer));
    let policy = spawn_blocking(move || policy.resolve(&directory, check, &peer)).await??;
    if let (Source::Attach, Some(refusal)) = (source, &policy.needs_ca) {
        bail!("{refusal}");
    }
    let Some(job) = agent.supervisor().job(&id).filter(|job| call.peer.may_see(job.spec().owner)) else {
        let run = run_of(agent.state(), &id)?.filter(|_| !agent.is_run());
        let run = run.ok_or_else(|| Refusal::conflict(format!("the supervisor of the job {id} is gone")))?;
        let request = Apply { policy: Choice::Resolved(Box::new(policy)), check: None };
        return spawn_blocking(move || run.call(Method::PUT, &format!("/v1/jobs/{id}/policy"), &request))
            .await?;
    };
    job.apply(policy.resolved, policy.name).await?;
    Ok(Answer { warnings: policy.warnings, ..Answer::live(job.status()) })
}

/// The verdict, denials and hosts of a live or ended job, from its verified log.
async fn report(agent: Arc<Agent>, call: Call) -> Result<JobReport> {
    let Status { job: id, log, .. } = find(&agent, &call).await?.status;
    let log =
        log.ok_or_else(|| Refusal::conflict(format!("the job {id} is not guarded, so it has no log")))?;
    let summarize = move || {
        if let Some(job) = agent.supervisor().job(&id) {
            // On a full disk, the report tells of what did reach the file.
            let _ = job.flush();
        } else if let Some(run) = run_of(agent.state(), &id)?.filter(|_| !agent.is_run()) {
            // Only its own writer has the last second of a live log.
            if let Ok(report) = run.get(&format!("/v1/jobs/{id}/report")) {
                return Ok(report);
            }
        }
        let report = audit::summarize(agent.state(), &log)?;
        ensure!(report.job == id.as_str(), "{} is no longer the log of the job {id}", log.display());
        Ok(report)
    };
    spawn_blocking(summarize).await?
}

/// The variables that hold the job's minted tokens, for whoever starts its processes.
async fn environment(agent: Arc<Agent>, call: Call) -> Result<BTreeMap<String, String>> {
    let id: Id = call.param(0).parse()?;
    let job = agent.supervisor().job(&id).filter(|job| call.peer.may_see(job.spec().owner));
    Ok(job.ok_or_else(|| no_such_job(&id))?.tokens().into_iter().collect())
}
