//! `evalguard detach`

use std::process::ExitCode;

use anyhow::Result;
use http::Method;

use crate::agent::Client;
use crate::agent::jobs::Answer;
use crate::state::{Id, StateDir};

#[derive(clap::Args)]
pub struct Args {
    /// The job's id, as `status` shows it
    job: Id,
}

pub fn main(Args { job }: Args) -> Result<ExitCode> {
    let client = Client::agent(&StateDir::from_env()?).patient();
    let Answer { status, .. } = client.call(Method::DELETE, &format!("/v1/jobs/{job}"), &())?;
    eprintln!(
        "evalguard: {job} is no longer guarded; the log is {}",
        status.log.unwrap_or_default().display()
    );
    Ok(ExitCode::SUCCESS)
}
