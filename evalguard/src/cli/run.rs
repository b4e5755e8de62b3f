//! `evalguard run`, and the two hidden commands by which it starts its other processes.

use std::process::ExitCode;

use anyhow::{Result, ensure};

pub use crate::sandbox::Options as Args;
use crate::sandbox::{self, Request, delegate};
use crate::state::StateDir;

pub fn main(options: Args) -> Result<ExitCode> {
    let state = StateDir::from_env()?;
    let request = Request::from_here(options)?;
    let status = if is_root() {
        block_on(sandbox::run(&state, request))
    } else {
        block_on(delegate::ask(&state, request))
    };
    status.map(ExitCode::from)
}

pub fn init() -> Result<ExitCode> {
    sandbox::init::main().map(|()| ExitCode::SUCCESS)
}

pub fn for_member(member: &str) -> Result<ExitCode> {
    ensure!(is_root(), "this command is a part of `evalguard agent`");
    block_on(delegate::serve(&StateDir::from_env()?, &serde_json::from_str(member)?))
        .map(|()| ExitCode::SUCCESS)
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    // The supervisor's tasks run on the workers, so a console that waits on its terminal stalls none.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
