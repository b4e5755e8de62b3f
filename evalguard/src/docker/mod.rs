//! Docker. dockerd calls the `evalguard` binary as it would runc, and that shim asks the agent to
//! admit and guard each selected container before it lets the real runtime go on.

mod admission;
mod container;
pub mod install;
pub mod invocation;
mod jobs;
mod record;
mod removals;
pub mod rules;
mod seat;
pub mod shim;
mod unguarded;

use std::sync::Arc;

use anyhow::Result;
use http::Method;
use serde_json::Value;

use self::admission::Containers;
use self::rules::Settings;
use crate::agent::{Access, Agent, Api, Call, Refusal};

/// The agent's side: its routes for the shim, and its watch on containers.
pub async fn serve(agent: &Arc<Agent>, api: &mut Api) -> Result<()> {
    let settings: Settings = agent.config().section("docker")?.unwrap_or_default();
    let containers = Arc::new(Containers::open(agent, settings.rules.clone())?);
    settings.rules.publish(agent.state())?;

    let served = Arc::clone(&containers);
    api.route(Method::POST, "/v1/docker/{container}/{step}", Access::Root, move |call| {
        answer(Arc::clone(&served), call)
    });
    agent.spawn("docker removals", containers.follow_removals());
    agent.spawn("docker events", unguarded::follow(Arc::clone(agent), settings));
    Ok(())
}

async fn answer(containers: Arc<Containers>, call: Call) -> Result<Option<Value>> {
    let id = call.param(0).parse()?;
    match call.param(1) {
        "create" => containers.create(id, call.json()?).await.map(Some),
        "start" => containers.start(id).await.map(|()| None),
        "exec" => containers.exec(id, call.json()?).await.map(Some),
        "delete" => containers.stopped(id).await.map(|()| None),
        _ => Err(Refusal::not_found("there is no such route")),
    }
}
