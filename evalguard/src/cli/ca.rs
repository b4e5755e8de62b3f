//! `evalguard ca`

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use crate::gateway::ca;
use crate::state::StateDir;

pub fn main() -> Result<ExitCode> {
    let certificate = ca::certificate(&StateDir::from_env()?)?;
    std::io::stdout().write_all(certificate.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}
