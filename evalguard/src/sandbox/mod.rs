//! `evalguard run`: a command in a jail, as one job.
//!
//! Three parts work together. The `console` stands where the caller does, and owns the terminal and
//! the signals. `supervise` is root, and guards the job's cgroup. `init` is PID 1 of the jail. Under
//! sudo the first two are one process; for a member of the agent's group, `delegate` joins them.

mod access;
mod broker;
mod caller;
mod channel;
mod console;
pub mod delegate;
mod environment;
mod filter;
pub mod init;
mod jail;
mod relay;
mod request;
mod supervise;
mod view;
mod warnings;

use anyhow::Result;
use tokio::sync::mpsc;

pub use request::{Options, Request};

use self::caller::Caller;
use self::console::Console;
use crate::policy::{self, Disk, Overrides, Wanted};
use crate::state::StateDir;

/// Runs a job for root, and returns `run`'s exit status.
pub async fn run(state: &StateDir, request: Request) -> Result<u8> {
    let options = &request.options;
    let wanted = options.policy.as_deref().map_or(Wanted::Empty, Wanted::FileOrPreset);
    let overrides =
        Overrides { allow: options.allow.clone(), check: options.check, observe: options.observe };
    let mut loaded = policy::load(wanted, &overrides, &Disk)?;
    // The path as it was typed may pass through symlinks, which must stay in place too.
    let typed = options.policy.iter().filter(|path| path.is_symlink() || path.components().count() > 1);
    let typed = typed.filter(|path| path.canonicalize().is_ok_and(|path| loaded.files.contains(&path)));
    let typed: Vec<_> = typed.map(|path| request.directory.join(path)).collect();
    loaded
        .files
        .extend(typed.into_iter().filter(|path| !path.starts_with("/dev") && !path.starts_with("/proc")));
    let caller = Caller::root(options.user.as_deref())?;

    let (console, stdio) = Console::open()?;
    let (signals, signalled) = mpsc::channel(16);
    let (events, heard) = mpsc::unbounded_channel();
    let ties = supervise::Ties { stdio, signals: signalled, events };
    let attending = console.attend(heard, |signal| _ = signals.try_send(signal));
    tokio::join!(attending, supervise::run(state, request, caller, loaded, ties)).0
}
