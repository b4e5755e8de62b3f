//! `run` without sudo. The member's process is only a console; the agent starts a root process that
//! does the rest, and takes from the member nothing but a request, three descriptors and signals.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::mpsc;

use super::caller::Caller;
use super::channel::Channel;
use super::console::Console;
use super::request::{Event, Options, Request};
use super::supervise::{self, Ties};
use crate::agent::delegate::{Member, ROUTE};
use crate::agent::{Client, Unreachable, policies};
use crate::policy::{self, Check, Disk, Loaded, Overrides, Wanted};
use crate::state::StateDir;

/// How long root's process waits for each part of the request.
const PATIENCE: Duration = Duration::from_secs(10);

/// The member's side. Returns `run`'s exit status.
pub async fn ask(state: &StateDir, request: Request) -> Result<u8> {
    let stream = Client::agent(state).stream(ROUTE, &()).map_err(|error| {
        let advice = "`run` needs sudo, or a running agent whose group you are in";
        if error.is::<Unreachable>() { error.context(advice) } else { error }
    })?;
    let channel = Channel::new(stream);
    let (console, stdio) = Console::open()?;
    // A refusal may come before the request is read, and says more than the broken pipe.
    let _ = channel.send(&request, &stdio.each_ref().map(AsFd::as_fd));
    drop(stdio);
    let (events, heard) = mpsc::unbounded_channel();
    let mut incoming = channel.incoming()?;
    tokio::spawn(
        async move { while incoming.recv().await.is_some_and(|event| events.send(event).is_ok()) {} },
    );
    console.attend(heard, |signal| drop(channel.send(&signal, &[]))).await
}

/// Root's side, with the member's connection as standard input.
pub async fn serve(state: &StateDir, member: &Member) -> Result<()> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let channel = Channel::new(stream.try_clone()?);
    let (request, caller, loaded, stdio) = match accept(&channel, member) {
        Ok(accepted) => accepted,
        Err(error) => return channel.send(&Event::failure(&error), &[]),
    };
    stream.set_read_timeout(None)?;

    // A member who stops listening must not hold up the job's end.
    let (events, mut heard) = mpsc::unbounded_channel();
    let teller = Arc::clone(&channel);
    let telling = tokio::task::spawn_blocking(move || {
        while heard.blocking_recv().is_some_and(|event: Event| teller.send(&event, &[]).is_ok()) {}
    });
    supervise::run(state, request, caller, loaded, Ties { stdio, signals: channel.incoming()?, events })
        .await;
    Ok(telling.await?)
}

fn accept(channel: &Channel, member: &Member) -> Result<(Request, Caller, Loaded, [OwnedFd; 3])> {
    let (request, stdio) = channel
        .receive::<Request>()
        .context("the agent cannot read the request; is it the same version of evalguard?")?;
    let stdio = stdio.try_into().map_err(|_| anyhow!("a job has three standard descriptors"))?;
    if let Some(option) = roots_option(&request.options) {
        bail!(
            "only root may use {option}: run it with sudo, or use a policy from the agent's policy directory"
        );
    }
    anyhow::ensure!(request.directory.is_absolute(), "the working directory is not an absolute path");
    let check = request.options.check;
    let loaded = match &request.options.policy {
        Some(name) => policies::load_named(&member.policy_dir, &name.to_string_lossy(), check)?,
        None => policy::load(Wanted::Empty, &Overrides::default(), &Disk)?,
    };
    Ok((request, Caller::member(member)?, loaded, stdio))
}

/// The first option given that would let a member choose what is root's to choose.
fn roots_option(options: &Options) -> Option<&'static str> {
    // Naming every field makes a new option a decision to be taken here.
    let Options {
        allow,
        check,
        log,
        user,
        observe,
        policy: _,
        job: _,
        run: _,
        env: _,
        keep_env: _,
        fail_on_denial: _,
        command: _,
    } = options;
    let given = [
        ("--allow", !allow.is_empty()),
        ("--check", check.is_some_and(|check| check != Check::Request)),
        ("--log", log.is_some()),
        ("--user", user.is_some()),
        ("--observe", *observe),
    ];
    given.into_iter().find_map(|(option, given)| given.then_some(option))
}
