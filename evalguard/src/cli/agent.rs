//! `evalguard agent`

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tokio::runtime::{Builder, Handle};

use crate::agent::{Agent, Config};
use crate::gateway;
use crate::state::StateDir;
use crate::sys::heap;

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file [default: /etc/evalguard/agent.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The directory of the policies that are chosen by name [default: /etc/evalguard/policies]
    #[arg(long, value_name = "DIR")]
    policy_dir: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz on this address, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    /// Let this group's members use the agent without root
    #[arg(long)]
    group: Option<String>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).try_init();
    let mut config = Config::load(args.config.as_deref())?;
    config.policy_dir = std::path::absolute(args.policy_dir.unwrap_or(config.policy_dir))?;
    config.metrics = args.metrics.or(config.metrics);
    config.group = args.group.or(config.group);
    heap::limit(gateway::most_threads()?);
    let runtime = Builder::new_multi_thread().enable_all().on_thread_park(heap::empty_cache).build()?;
    runtime.spawn(rouse_workers());
    let served = runtime.block_on(runtime.spawn(serve(config)));
    runtime.shutdown_background();
    served?.map(|()| ExitCode::SUCCESS)
}

/// A worker empties its cache as it goes to sleep, so those that sleep on are woken now and then.
async fn rouse_workers() {
    loop {
        tokio::time::sleep(heap::TIDY).await;
        (0..Handle::current().metrics().num_workers()).for_each(|_| drop(tokio::spawn(async {})));
    }
}

async fn serve(config: Config) -> Result<()> {
    let agent = Agent::open(StateDir::from_env()?, config).await?;
    let mut api = agent.api();
    crate::docker::serve(&agent, &mut api).await?;
    crate::kubernetes::serve(&agent)?;

    agent.serve(api).await
}
