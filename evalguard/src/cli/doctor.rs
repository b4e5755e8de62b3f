//! `evalguard doctor`

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::doctor::{self, Check};
use crate::state::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// Be the trial's job, in this cgroup
    #[arg(long, hide = true)]
    probe: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    if let Some(cgroup) = args.probe {
        return doctor::probe(&cgroup).map(|()| ExitCode::SUCCESS);
    }
    let mut status = ExitCode::SUCCESS;
    doctor::examine(&StateDir::from_env()?, |Check { subject, outcome }| match outcome {
        Ok(finding) => println!("ok    {subject:<19} {finding}"),
        Err(error) => {
            println!("FAIL  {subject:<19} {error:#}");
            status = ExitCode::FAILURE;
        }
    });
    Ok(status)
}
