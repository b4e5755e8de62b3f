//! `evalguard policy apply`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use http::Method;

use crate::agent::jobs::{self, Answer, Apply};
use crate::agent::policies::Choice;
use crate::agent::{About, Client};
use crate::job::State;
use crate::policy::Check;
use crate::state::{Id, StateDir};

#[derive(clap::Args)]
pub struct Args {
    /// The job's id, as `status` shows it
    job: Id,
    /// A file (with a slash, or ending in .toml), or a name in the agent's policy directory
    #[arg(value_name = "FILE|NAME")]
    policy: PathBuf,
    /// Replace the policy's top-level check
    #[arg(long, value_name = "LEVEL", ignore_case = true)]
    check: Option<Check>,
}

pub fn main(Args { job, policy, check }: Args) -> Result<ExitCode> {
    let state = StateDir::from_env()?;
    let request = Apply { policy: Choice::from_argument(&policy, check)?, check };
    let path = format!("/v1/jobs/{job}/policy");
    // Root can reach a `run` with no agent. Names are still the agent's to look up, while it is there.
    let agent = Client::agent(&state);
    let answer = match jobs::run_of(&state, &job).ok().flatten() {
        Some(run) if agent.get::<About>("/v1/agent").is_err() => run.call(Method::PUT, &path, &request),
        _ => agent.patient().call(Method::PUT, &path, &request),
    };
    let Answer { status, warnings, .. } = answer?;
    warnings.iter().for_each(|warning| eprintln!("{warning}"));
    let still = if status.state == State::Tripped { ", and is tripped" } else { "" };
    eprintln!("evalguard: {job} is under the new policy{still}");
    Ok(ExitCode::SUCCESS)
}
