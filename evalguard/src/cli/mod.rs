//! The command line: a file for each command.

mod agent;
mod attach;
mod ca;
mod completions;
mod detach;
mod docker;
mod doctor;
mod kubernetes;
mod log;
mod log_files;
mod log_prune;
mod log_show;
mod policy;
mod policy_apply;
mod policy_draft;
mod report;
mod run;
mod scan_env;
mod status;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Egress enforcer for AI evaluation jobs
#[derive(Parser)]
#[command(name = "evalguard", version)]
#[command(
    after_help = "To start: `sudo evalguard doctor`, then `sudo evalguard run --allow HOST -- COMMAND`."
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a command under guard
    Run(run::Args),
    /// Say what jobs tried, from their logs
    Report(report::Args),
    /// Check, explain and write policies
    Policy(policy::Args),
    /// Show, verify, ship and prune logs
    Log(log::Args),
    /// Look for credentials in an environment (exit status: 0 clean, 1 findings, 2 error)
    ScanEnv(scan_env::Args),
    /// Show each job's counters against its budgets
    Status(status::Args),
    /// Guard many jobs on this node
    Agent(agent::Args),
    /// Guard a job that is running already, through the agent
    Attach(attach::Args),
    /// Lift the guard from a job, and close its log
    Detach(detach::Args),
    /// Guard Docker's containers
    Docker(docker::Args),
    /// Admit pods, and clean a node
    Kubernetes(kubernetes::Args),
    /// Check that this machine can guard jobs, by guarding one
    Doctor(doctor::Args),
    /// Print the certificate that a job must trust under the `request` check
    Ca,
    /// Print a completion script for a shell
    Completions(completions::Args),
    #[command(hide = true)]
    Man { directory: PathBuf },
    #[command(hide = true)]
    RunInit,
    #[command(hide = true)]
    RunFor { member: String },
}

pub fn main() -> ExitCode {
    crate::sys::nss::load_no_modules();
    if let Some(status) = crate::docker::shim::main() {
        return status;
    }
    // Each command has its own exit status for "evalguard failed".
    let (outcome, failure) = match parse().command {
        Command::Run(args) => (run::main(args), 125),
        Command::RunInit => (run::init(), 125),
        Command::RunFor { member } => (run::for_member(&member), 125),
        Command::Policy(args) => (policy::main(args), 2),
        Command::Agent(args) => (agent::main(args), 1),
        Command::Attach(args) => (attach::main(args), 1),
        Command::Detach(args) => (detach::main(args), 1),
        Command::Status(args) => (status::main(args), 1),
        Command::Doctor(args) => (doctor::main(args), 1),
        Command::ScanEnv(args) => (scan_env::main(args), 2),
        Command::Log(args) => (log::main(args), 2),
        Command::Report(args) => (report::main(args), 2),
        Command::Docker(args) => (docker::main(args), 1),
        Command::Kubernetes(args) => (kubernetes::main(args), 1),
        Command::Ca => (ca::main(), 2),
        Command::Completions(args) => (completions::main(args), 2),
        Command::Man { directory } => (completions::man(&directory), 2),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("evalguard: {error:#}");
        ExitCode::from(failure)
    })
}

/// Under `run`, a usage error must not look like the job's own exit status.
fn parse() -> Cli {
    Cli::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().nth(1).is_some_and(|command| command == "run") {
            let _ = error.print();
            std::process::exit(125);
        }
        error.exit()
    })
}
