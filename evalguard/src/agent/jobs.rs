//! The routes that see and change jobs, whichever process supervises them.

use std::sync::Arc;

use anyhow::{Result, bail};
use http::Method;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::policies::Choice;
use super::{Access, Agent, Api, Call, Client, Refusal};
use crate::job::{self, State, Status};
use crate::policy::Check;
use crate::record::{Ending, Source};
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
    let found = match agent.supervisor().job(&id) {
        Some(job) => Some(Answer::live(job.status())),
        None => {
            let (state, id) = (agent.state().clone(), id.clone());
            let elsewhere =
                spawn_blocking(move || anyhow::Ok(job::survey(&state)?.into_iter().find(|s| s.job == id)));
            elsewhere.await??.map(Answer::live)
        }
    };
    let found = found.or_else(|| agent.unguarded().get(&id).map(Answer::live));
    let found = found.or_else(|| agent.ended(&id).map(Answer::ended));
    found.filter(|found| call.peer.may_see(found.status.owner)).ok_or_else(|| no_such_job(&id))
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
