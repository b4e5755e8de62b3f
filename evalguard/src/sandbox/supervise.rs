//! Root's side of a `run`: from the environment gate to the closed log.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::process::Uid;
use tokio::sync::mpsc;

use super::caller::Caller;
use super::console;
use super::environment::{self, Environment};
use super::init::Plan;
use super::jail::Jail;
use super::request::{Event, Events, Request, note};
use super::view::Wishes;
use crate::agent::escape::USER_NAMESPACES;
use crate::job::{Job, JobSpec, Role, SeatSpec, Status, Supervisor};
use crate::policy::{CredentialSource, Loaded};
use crate::record::{Ending, Source};
use crate::state::{Id, StateDir};
use crate::{agent, audit, gateway, secrets};

const DENIED: u8 = 121;
const ENVIRONMENT_REFUSED: u8 = 122;
const TRIPPED: u8 = 124;

const PIPEFS_MAGIC: i64 = 0x5049_5045;

/// What ties a job to its console.
pub struct Ties {
    pub stdio: [OwnedFd; 3],
    /// When this closes the caller is gone, and the job is killed.
    pub signals: mpsc::Receiver<i32>,
    pub events: Events,
}

/// Runs the job. Whatever happens, the last event is [`Event::Ended`].
pub async fn run(state: &StateDir, request: Request, caller: Caller, loaded: Loaded, ties: Ties) {
    let events = ties.events.clone();
    super::warnings::send_to(&events);
    let last = guard(state, request, caller, loaded, ties).await;
    let _ = events.send(last.unwrap_or_else(|error| Event::failure(&error)));
}

async fn guard(
    state: &StateDir,
    request: Request,
    caller: Caller,
    loaded: Loaded,
    ties: Ties,
) -> Result<Event> {
    let Ties { stdio, signals, events } = ties;
    for warning in &loaded.warnings {
        let _ = events.send(Event::Say(format!("{}\n", warning.trim_end())));
    }
    let environment = Environment::choose(&request, &loaded.policy)?;
    let handed_on = environment.handed_on();
    if let Err(findings) = secrets::gate(&loaded.policy, handed_on.iter().cloned()) {
        let summary = format!("evalguard: {}\n", findings.to_string().trim_end());
        return Ok(Event::Ended { status: ENVIRONMENT_REFUSED, summary });
    }
    environment.notes.iter().for_each(|text| note(&events, text));
    hand_over(&stdio, &caller)?;

    state.create()?;
    let claimant = if caller.member { caller.account.uid } else { 0 };
    if let Some(run) = &request.options.run {
        agent::runs::claim(state, run, claimant)?;
    }
    if let Some(job) = &request.options.job {
        agent::runs::claim_job(state, job, claimant)?;
    }
    let accepted = secrets::accepted_values(&loaded.policy, handed_on);
    let spec = JobSpec { accepted, ..specify(&request, &caller, loaded) };
    let supervisor = Supervisor::open(state, Role::Run).await?;
    let outcome = async {
        let _api = agent::serve_run(state, &supervisor)?;
        let news = supervisor.news();
        let job = supervisor.start(spec).await?;
        let outcome = async {
            let plan = plan(state, &request, &caller, &job, environment)?;
            keep_apart(&plan.view.protected, &stdio)?;
            let cgroup = job.enclose(&caller.cgroup, SeatSpec::default()).await?;
            Jail::start(&job, cgroup, &plan, stdio)?.watch(signals, news, &events).await
        };
        let outcome = outcome.await;
        let ending = if outcome.is_ok() { Ending::Finished } else { Ending::Failed };
        let ended = job.end(ending, outcome.as_ref().ok().copied()).await;
        anyhow::Ok((outcome?, ended?))
    };
    let outcome = outcome.await;
    let stopped = supervisor.stop().await;
    let (own, status) = outcome?;
    stopped?;
    conclude(state, &request, own, &status)
}

/// Checks the job's descriptors, and lets it reopen its pipes and terminal, as `> /dev/stderr` does.
fn hand_over(stdio: &[OwnedFd; 3], caller: &Caller) -> Result<()> {
    for fd in stdio {
        let found = rustix::fs::fstat(fd)?;
        ensure!(console::is_plain(&found) || fd.is_terminal(), "a job takes only files, pipes and terminals");
        let nameless = rustix::fs::fstatfs(fd)?.f_type == PIPEFS_MAGIC;
        if !caller.member && found.st_uid == 0 && (nameless || fd.is_terminal()) {
            rustix::fs::fchown(fd, Some(Uid::from_raw(caller.user.uid)), None)?;
        }
    }
    Ok(())
}

/// A descriptor leads to its file past every mount.
fn keep_apart(protected: &[PathBuf], stdio: &[OwnedFd; 3]) -> Result<()> {
    for path in protected {
        let Ok(file) = rustix::fs::stat(path) else { continue };
        let is_it = |fd| {
            rustix::fs::fstat(fd)
                .is_ok_and(|found| (found.st_dev, found.st_ino) == (file.st_dev, file.st_ino))
        };
        ensure!(
            !stdio.iter().any(is_it),
            "{path:?} must stay out of the job's reach, so it cannot be its input or output"
        );
    }
    Ok(())
}

fn specify(request: &Request, caller: &Caller, loaded: Loaded) -> JobSpec {
    let options = &request.options;
    // Arguments may hold secrets, so the program alone is recorded.
    let program = options.command.first().map(|program| program.to_string_lossy()).unwrap_or_default();
    let labels = [
        ("command", secrets::redact(&program).chars().take(256).collect()),
        ("user", caller.user.name.clone()),
    ];
    JobSpec {
        run: options.run.clone(),
        policy_name: options.policy.as_ref().filter(|_| caller.member).map(|name| name.display().to_string()),
        policy_files: loaded.files,
        log: options.log.as_ref().map(|log| request.directory.join(log)),
        owner: caller.account.uid,
        labels: BTreeMap::from(labels.map(|(key, value)| (key.to_owned(), value))),
        tolerated: loaded
            .policy
            .tolerates(USER_NAMESPACES)
            .then(|| USER_NAMESPACES.into())
            .into_iter()
            .collect(),
        caller_env: request.text_variables(),
        outlives_cgroups: true,
        ..JobSpec::new(options.job.clone().unwrap_or_else(Id::generate), Source::Run, loaded.policy)
    }
}

fn plan(
    state: &StateDir,
    request: &Request,
    caller: &Caller,
    job: &Job,
    environment: Environment,
) -> Result<Plan> {
    let spec = job.spec();
    let policy = &spec.policy;
    let home =
        caller.home(request.variables.iter().find(|(name, _)| name == "HOME").map(|(_, home)| home.into()));
    let expand = |paths: &[PathBuf]| -> Result<Vec<PathBuf>> {
        let expand = |path: &PathBuf| match path.strip_prefix("~") {
            Ok(rest) => {
                Ok(home.as_ref().with_context(|| format!("{path:?}: the caller has no home"))?.join(rest))
            }
            Err(_) => Ok(path.clone()),
        };
        paths.iter().map(expand).collect()
    };

    let mut protected = vec![state.path().to_owned(), "/etc/evalguard".into()];
    protected.extend(spec.log.iter().chain(&spec.policy_files).cloned());
    protected.extend(request.options.log.iter().map(|log| request.directory.join(log)));
    let mut credentials = Vec::new();
    for credential in &policy.credentials {
        if let CredentialSource::File(file) = &credential.source {
            credentials.push(std::path::absolute(file)?);
        }
    }
    protected.extend(credentials.iter().cloned());
    let settings = ["EVALGUARD_LOG_KEY", "EVALGUARD_SHIP_CONFIG"].into_iter().filter_map(std::env::var_os);
    protected.extend(settings.flat_map(std::path::absolute));

    let roots = environment.root_files(request);
    let variables = environment.complete(&caller.user, job.tokens());
    let user_namespaces = policy.tolerates(USER_NAMESPACES);
    let program =
        request.options.command.first().filter(|program| program.as_encoded_bytes().contains(&b'/'));
    let view = Wishes {
        directory: request.directory.clone(),
        login_homes: [&caller.account, &caller.user]
            .iter()
            .filter_map(|account| account.home.clone())
            .collect(),
        reach: caller.member.then(|| caller.account.clone()),
        read: expand(&policy.files.read)?,
        write: expand(&policy.files.write)?,
        unix: expand(&policy.network.unix)?,
        protected,
        credentials,
        program: program.map(|program| request.directory.join(program)),
        programs: environment::program_directories(&variables),
        ca: gateway::ca::certificate(state)?,
        roots,
        user_namespaces,
        home,
    };
    Ok(Plan {
        command: request.options.command.clone(),
        environment: variables.into_iter().collect(),
        user: caller.user.clone(),
        umask: request.umask,
        open_files: request.open_files,
        user_namespaces,
        broker: std::env::var_os("EVALGUARD_UNIX_BROKER").is_some_and(|value| value == "1"),
        view,
    })
}

fn conclude(state: &StateDir, request: &Request, own: u8, status: &Status) -> Result<Event> {
    let log = status.log.as_deref().context("the job has no log")?;
    let summary = audit::summarize(state, log)?.brief();
    let status = match status {
        Status { trip: Some(_), .. } => TRIPPED,
        Status { counters, .. } if request.options.fail_on_denial && counters.denials > 0 => DENIED,
        _ => own,
    };
    Ok(Event::Ended { status, summary })
}
