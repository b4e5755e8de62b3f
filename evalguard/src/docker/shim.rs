//! evalguard as Docker's runtime. It holds no policy: it asks the agent, writes down the answer,
//! and becomes the real runtime.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Method;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::admission::Create;
use super::container::{Container, ContainerId};
use super::invocation::Invocation;
use super::record::Record;
use super::rules::Rules;
use crate::agent::Client;
use crate::container::Trust;
use crate::container::oci::Spec;
use crate::state::StateDir;

/// Left in a guarded container's bundle, so that losing the state directory lets no `exec` through.
const MARKER: &str = "evalguard";

/// Acts as the runtime, if this process was called as one.
pub fn main() -> Option<ExitCode> {
    let call = Invocation::parse(std::env::args_os().skip(1))?;
    Some(act(&call).unwrap_or_else(|error| fail(&call, &error)))
}

fn act(call: &Invocation) -> Result<ExitCode> {
    // Docker's plugins use its default runtime too. They are not containers, and have no labels.
    let is_plugin = call.path("--root").is_some_and(|root| root.to_string_lossy().contains("/plugins."));
    if let Some(verb @ ("create" | "run" | "restore" | "start" | "exec" | "delete")) = call.verb()
        && !is_plugin
    {
        let state = call.state_dir.as_deref().map_or_else(StateDir::from_env, StateDir::at)?;
        let id = call.container().unwrap_or_default().parse().context("this runtime is for Docker alone")?;
        let shim = Shim { call, state, id };
        match verb {
            "create" | "run" | "restore" => shim.create()?,
            _ if !shim.is_guarded()? => {}
            "start" => shim.start()?,
            "exec" => shim.exec()?,
            _ => return shim.delete(),
        }
    }
    let error = call.runtime().args(&call.command).exec();
    Err(error).with_context(|| format!("cannot start the runtime {}", call.runtime))
}

fn fail(call: &Invocation, error: &anyhow::Error) -> ExitCode {
    let message = format!("evalguard: {error:#}");
    // containerd gives Docker the last error in this log as the reason.
    let entry = json!({"level": "error", "msg": message, "time": jiff::Timestamp::now()});
    let log = call.path("--log").and_then(|log| File::options().create(true).append(true).open(log).ok());
    if log.is_none_or(|mut log| log.write_all(format!("{entry}\n").as_bytes()).is_err()) {
        eprintln!("{message}");
    }
    ExitCode::FAILURE
}

struct Shim<'a> {
    call: &'a Invocation,
    state: StateDir,
    id: ContainerId,
}

impl Shim<'_> {
    fn create(&self) -> Result<()> {
        let bundle = self.call.path("--bundle").context("no --bundle is given")?;
        let (path, spec) = read(bundle.join("config.json"))?;
        let judged = Spec::deserialize(&spec).context("cannot read the container's OCI specification")?;
        let directory = Container::find(&self.id, &judged).context("cannot find the container's labels")?;
        let container = Container::read(&directory)?;
        let selected = Rules::in_force(&self.state)?.select(container.name(), &container.config.labels);
        if selected.is_none() && !self.is_guarded()? {
            return Ok(());
        }
        // The others would run the container's first instruction before it could be guarded.
        ensure!(
            self.call.verb() == Some("create"),
            "a guarded container cannot be restored from a checkpoint"
        );
        File::create(bundle.join(MARKER))?;
        let pid_file = self.call.path("--pid-file").context("no --pid-file is given")?.to_owned();
        let request = Create { directory, pid_file, runtime: self.call.runtime.clone(), spec };
        let edited: Value = self.ask("create", &request)?;
        Trust::new(&self.state).install(&bundle.join(&judged.root.path))?;
        Ok(fs::write(path, edited.to_string())?)
    }

    fn start(&self) -> Result<()> {
        self.ask("start", &()).inspect_err(|_| {
            // The container's first process is waiting for `start`. Older Dockers would leave it there.
            let mut kill = self.call.runtime();
            kill.args(["kill", &self.id.to_string(), "KILL"]);
            let _ = kill.stdout(Stdio::null()).stderr(Stdio::null()).status();
        })
    }

    fn exec(&self) -> Result<()> {
        let (path, process) = read(self.call.path("--process").context("no --process is given")?.into())?;
        let edited: Value = self.ask("exec", &process)?;
        Ok(fs::write(path, edited.to_string())?)
    }

    /// Docker gives the container's addresses to others once this returns, so its job must lose
    /// them first. An agent that is away sees to that when it is back.
    fn delete(&self) -> Result<ExitCode> {
        let status = self.call.runtime().args(&self.call.command).status()?;
        let agent = Client::agent(&self.state).timeout(Duration::from_secs(2));
        let _ = agent.call::<()>(Method::POST, &format!("/v1/docker/{}/delete", self.id), &());
        Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
    }

    fn is_guarded(&self) -> Result<bool> {
        // containerd keeps the runtime's log in the bundle.
        let bundle = self.call.path("--log").and_then(Path::parent);
        Ok(bundle.is_some_and(|bundle| bundle.join(MARKER).exists())
            || Record::exists(&self.state, &self.id)?)
    }

    fn ask<T: DeserializeOwned>(&self, step: &str, request: &impl Serialize) -> Result<T> {
        Client::agent(&self.state).patient().call(
            Method::POST,
            &format!("/v1/docker/{}/{step}", self.id),
            request,
        )
    }
}

fn read(path: PathBuf) -> Result<(PathBuf, Value)> {
    let parse = || anyhow::Ok(serde_json::from_slice(&fs::read(&path)?)?);
    let value = parse().with_context(|| format!("cannot read {}", path.display()))?;
    Ok((path, value))
}
