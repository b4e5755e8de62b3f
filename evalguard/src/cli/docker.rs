//! `evalguard docker`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;

use crate::agent::trust;
use crate::docker::install::DaemonFile;
use crate::state::StateDir;
use crate::text::Inert;

const DAEMON_JSON: &str = "/etc/docker/daemon.json";

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Docker's configuration file [default: /etc/docker/daemon.json]
    #[arg(long, global = true, value_name = "FILE")]
    config_file: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Make evalguard Docker's default runtime, in front of the one that was
    Install,
    /// Undo `install`
    Uninstall,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let path = args.config_file.as_deref().unwrap_or(DAEMON_JSON.as_ref());
    let file = DaemonFile::read(path)?;
    match args.command {
        Command::Install => {
            let binary = std::env::current_exe()?;
            trust::check(&binary)
                .context("Docker would run this binary as root: install it in /usr/local/bin")?;
            let state = StateDir::from_env()?;
            let is_chosen = std::env::var_os("EVALGUARD_STATE_DIR").is_some_and(|value| !value.is_empty());
            let behind = file.install(&binary, is_chosen.then_some(state.path()))?;
            println!("{}: evalguard is the default runtime, in front of {}.", path.display(), Inert(&behind));
            // Another file may be another daemon's.
            if args.config_file.is_none() && file.reload() {
                println!("Docker was told to reload. Containers made before now keep their runtime.");
            } else {
                println!("It takes effect when Docker is started or reloaded: systemctl reload docker");
            }
        }
        Command::Uninstall if file.uninstall()? => {
            println!("{}: evalguard is removed. Restart Docker: systemctl restart docker", path.display());
            println!("Containers made since `install` name evalguard as their runtime: make them anew.");
        }
        Command::Uninstall => println!("{}: evalguard is not installed.", path.display()),
    }
    Ok(ExitCode::SUCCESS)
}
