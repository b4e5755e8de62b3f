//! `evalguard attach`

use std::path::{PathBuf, absolute};
use std::process::ExitCode;

use anyhow::{Context, Result};
use http::Method;

use crate::agent::Client;
use crate::agent::attach::{Attach, cgroup_name};
use crate::agent::jobs::Answer;
use crate::agent::policies::Choice;
use crate::policy::Check;
use crate::state::{Id, StateDir};
use crate::text::Inert;

#[derive(clap::Args)]
pub struct Args {
    /// The job's cgroup: its directory, or its name as in /proc/PID/cgroup
    #[arg(long, value_name = "PATH", required_unless_present = "pid", conflicts_with = "pid")]
    cgroup: Option<PathBuf>,
    /// Guard this process's whole cgroup. Nothing is moved
    #[arg(long)]
    pid: Option<u32>,
    /// A file (with a slash, or ending in .toml), or a name in the agent's policy directory
    #[arg(long, value_name = "FILE|NAME")]
    policy: PathBuf,
    /// Replace the policy's top-level check
    #[arg(long, value_name = "LEVEL", ignore_case = true)]
    check: Option<Check>,
    /// The job's id [default: a new one, which is printed]
    #[arg(long, value_name = "ID")]
    job: Option<Id>,
    /// Share the policy's [run_budget] with the node's other jobs of this run
    #[arg(long, value_name = "ID")]
    run: Option<Id>,
    /// Where to create the log [default: in the state directory]
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// For a cgroup that is still empty: the network namespace that its processes will use
    #[arg(long, value_name = "PATH")]
    netns: Option<PathBuf>,
    /// The resolvers and search list for the job's look-ups [default: the job's own, if it cannot
    /// have written them, or else the node's]
    #[arg(long, value_name = "FILE")]
    resolv_conf: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let read = |path: PathBuf| {
        std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let request = Attach {
        cgroup: args.cgroup.as_deref().map(cgroup_name),
        pid: args.pid,
        policy: Choice::from_argument(&args.policy, args.check)?,
        check: args.check,
        job: args.job,
        run: args.run,
        log: args.log.map(absolute).transpose()?,
        netns: args.netns.map(absolute).transpose()?,
        resolv_conf: args.resolv_conf.map(read).transpose()?,
        labels: Default::default(),
    };
    let client = Client::agent(&StateDir::from_env()?).patient();
    let Answer { status, warnings, .. } = client.call(Method::POST, "/v1/jobs", &request)?;
    warnings.iter().for_each(|warning| eprintln!("{warning}"));
    if !status.tolerated.is_empty() {
        eprintln!("evalguard: the job could step around the guard: {}", status.tolerated.join(", "));
    }
    let (cgroup, log) = (status.cgroup.to_string_lossy(), status.log.unwrap_or_default());
    eprintln!("evalguard: guarding {}; the log is {}", Inert(&cgroup), log.display());
    println!("{}", status.job);
    Ok(ExitCode::SUCCESS)
}
