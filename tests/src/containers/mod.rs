//! What container runtimes need from the lab: a sealed machine, their programs, and images.

pub mod docker;
pub mod image;
pub mod kubernetes;
pub mod page;
pub mod seal;
pub mod tools;

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Runs a command that must succeed, and gives its standard output without the last newline.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {command:?}"))?;
    let (stdout, stderr) = (String::from_utf8_lossy(&done.stdout), String::from_utf8_lossy(&done.stderr));
    ensure!(done.status.success(), "{command:?} failed with {}:\n{stdout}{stderr}", done.status);
    Ok(stdout.trim_end().to_owned())
}
