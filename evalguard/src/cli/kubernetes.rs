//! `evalguard kubernetes`: what the chart runs besides the agent.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::agent::Config;
use crate::kubernetes::{admission, clean};
use crate::state::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The agent's configuration file [default: /etc/evalguard/agent.toml]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Serve the admission webhook
    Admit {
        /// The name of its Service, its Secret and its webhook configurations
        #[arg(long)]
        name: String,
        #[arg(long, value_name = "ADDRESS")]
        listen: SocketAddr,
    },
    /// Once no pod is guarded, remove this node's keys and logs and all else that the agent left
    Clean {
        /// Afterwards stay, and accept connections here, for a readiness probe
        #[arg(long, value_name = "ADDRESS")]
        then_listen: Option<SocketAddr>,
    },
}

pub fn main(args: Args) -> Result<ExitCode> {
    let _ = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).try_init();
    let config = Config::load(args.config.as_deref())?;
    let runtime = tokio::runtime::Runtime::new()?;
    let done = runtime.block_on(async {
        // The first process of a container ignores a signal that it does not handle.
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            done = run(args.command, &config) => done,
            _ = terminate.recv() => Ok(()),
        }
    });
    runtime.shutdown_background();
    done.map(|()| ExitCode::SUCCESS)
}

async fn run(command: Command, config: &Config) -> Result<()> {
    match command {
        Command::Admit { name, listen } => admission::serve(config, &name, listen).await,
        Command::Clean { then_listen } => {
            clean::clean(&StateDir::from_env()?, &config.section("kubernetes")?.unwrap_or_default()).await?;
            tracing::info!("nothing of evalguard's is left on this node");
            let Some(address) = then_listen else { return Ok(()) };
            let listener = TcpListener::bind(address).await?;
            loop {
                listener.accept().await?;
            }
        }
    }
}
