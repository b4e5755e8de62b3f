//! Guarding pods. Admission puts a [`hold`] on each selected pod, and the node's agent, as an NRI
//! plugin of containerd, lifts it once the pod is guarded.

pub mod admission;
pub mod clean;
mod cluster;
mod containers;
mod events;
mod hold;
pub mod nri;
mod plugin;
mod pods;
mod policies;
mod sandbox;
mod seat;
mod settings;

use std::sync::Arc;

use anyhow::Result;

pub use settings::Settings;

use crate::agent::Agent;

/// Guards the node's pods, if the agent's configuration has a `[kubernetes]` table.
pub fn serve(agent: &Arc<Agent>) -> Result<()> {
    let Some(settings) = agent.config().section::<Settings>("kubernetes")? else { return Ok(()) };
    let pods = Arc::new(pods::Pods::new(agent, settings)?);
    agent.spawn("nri", plugin::serve(pods.clone(), agent.condition("nri")));
    agent.spawn("pod news", pods.clone().follow_news(agent.supervisor().news()));
    agent.spawn("pod policies", pods.follow_policies());
    Ok(())
}

/// kubectl's tables show only a message's first line.
fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
