//! Root's side of a `run`: from the environment gate to the closed log.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::IsTerminal;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use evalguard_common::Reason;
use rustix::process::{Uid, WaitId, WaitIdOptions};
use tokio::sync::{broadcast, mpsc};
use tokio::task::spawn_blocking;

use super::caller::Caller;
use super::channel::Channel;
use super::console::{self, FORWARDED};
use super::environment::{self, Environment};
use super::init::{Order, Plan, Report};
use super::request::{Event, Request};
use super::view::Wishes;
use crate::job::{Job, JobSpec, News, Role, SeatSpec, Status, Supervisor};
use crate::policy::{CredentialSource, Loaded, OnTrip};
use crate::record::{Attempt, Ending, Source, Trip};
use crate::state::{Id, StateDir};
use crate::sys::cgroup::Cgroup;
use crate::sys::spawn;
use crate::{agent, audit, gateway, secrets};

const DENIED: u8 = 121;
const ENVIRONMENT_REFUSED: u8 = 122;
const TRIPPED: u8 = 124;
const KILLED: u8 = 128 + libc::SIGKILL as u8;
const PIPEFS_MAGIC: i64 = 0x5049_5045;

/// What ties a job to its console.
pub struct Ties {
    pub stdio: [OwnedFd; 3],
    /// When this closes the caller is gone, and the job is killed.
    pub signals: mpsc::Receiver<i32>,
    pub events: Events,
}

type Events = mpsc::UnboundedSender<Event>;

/// Runs the job. Whatever happens, the last event is [`Event::Ended`].
pub async fn run(state: &StateDir, request: Request, caller: Caller, loaded: Loaded, ties: Ties) {
    let events = ties.events.clone();
    super::warnings::send_to(&events);
    let last = guard(state, request, caller, loaded, ties).await;
    let _ = events.send(last.unwrap_or_else(|error| Event::failure(&error)));
}

fn note(events: &Events, text: &str) {
    let _ = events.send(Event::Say(format!("evalguard: {text}\n")));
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
    if let Some(run) = &request.options.run {
        agent::runs::claim(state, run, if caller.member { caller.account.uid } else { 0 })?;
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
            .tolerates("USER_NAMESPACES")
            .then(|| "USER_NAMESPACES".into())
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
    for credential in &policy.credentials {
        if let CredentialSource::File(file) = &credential.source {
            protected.push(std::path::absolute(file)?);
        }
    }
    let settings = ["EVALGUARD_LOG_KEY", "EVALGUARD_SHIP_CONFIG"].into_iter().filter_map(std::env::var_os);
    protected.extend(settings.flat_map(std::path::absolute));

    let variables = environment.complete(&caller.user, job.tokens());
    let user_namespaces = policy.tolerates("USER_NAMESPACES");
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
        programs: environment::program_directories(&variables),
        ca: gateway::ca::certificate(state)?,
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

/// A job's init, seen from outside.
struct Jail<'a> {
    job: &'a Job,
    cgroup: Arc<Cgroup>,
    channel: Arc<Channel>,
    init: OwnedFd,
}

impl<'a> Jail<'a> {
    fn start(job: &'a Job, cgroup: Arc<Cgroup>, plan: &Plan, stdio: [OwnedFd; 3]) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let null = File::open("/dev/null")?;
        let init = spawn::init(
            [c"evalguard", c"run-init"],
            cgroup.as_fd(),
            [theirs.as_fd(), null.as_fd(), null.as_fd()],
        );
        let init = init.context("cannot make the job's namespaces, for which `run` needs CAP_SYS_ADMIN")?;
        drop(theirs);
        let channel = Channel::new(ours);
        channel.send(plan, &stdio.each_ref().map(AsFd::as_fd)).context("the job's init did not start")?;
        Ok(Self { job, cgroup, channel, init })
    }

    /// Returns the command's exit status, once all of the job's processes are gone.
    async fn watch(
        self,
        mut signals: mpsc::Receiver<i32>,
        mut news: broadcast::Receiver<News>,
        events: &Events,
    ) -> Result<u8> {
        let mut reports = self.channel.incoming()?;
        let (mut started, mut frozen, mut attended) = (false, false, true);
        let status = loop {
            tokio::select! {
                report = reports.recv() => match report {
                    Some(Report::Note(text)) => note(events, &text),
                    Some(Report::Started) => {
                        started = true;
                        let _ = events.send(Event::Started);
                    }
                    Some(Report::Stopped) => drop(events.send(Event::Stopped)),
                    Some(Report::Refused { thread, protocol }) => self.record(thread, protocol),
                    Some(Report::Failed(cause)) => bail!(cause),
                    Some(Report::Exited(status)) => break status,
                    None if started || self.job.status().trip.is_some() => break KILLED,
                    None => bail!("the job's init died before the command started"),
                },
                signal = signals.recv(), if attended => match signal {
                    Some(libc::SIGINT | libc::SIGTERM | libc::SIGHUP | libc::SIGQUIT) if frozen => self.cgroup.kill()?,
                    Some(signal) if FORWARDED.contains(&signal) => drop(self.channel.send(&Order::Signal(signal), &[])),
                    Some(_) => {}
                    None => {
                        attended = false;
                        self.cgroup.kill()?;
                    }
                },
                Ok(News::Tripped(_, trip)) = news.recv() => {
                    note(events, &describe(&trip));
                    frozen |= trip.action == OnTrip::Freeze;
                    if frozen {
                        let _ = events.send(Event::Frozen);
                    }
                }
            }
        };
        // A freeze may catch init between its last report and its exit.
        let _ = self.cgroup.kill();
        spawn_blocking(move || {
            rustix::process::waitid(WaitId::PidFd(self.init.as_fd()), WaitIdOptions::EXITED)
        })
        .await?
        .ok();
        Ok(status)
    }

    fn record(&self, thread: u32, protocol: String) {
        let (pid, command) = identify(&self.cgroup, thread).unzip();
        let attempt = Attempt {
            reason: Some(Reason::Protocol),
            protocol: Some(protocol),
            pid,
            command,
            ..Attempt::default()
        };
        self.job.record(attempt, 1);
        let _ = self.channel.send(&Order::Recorded, &[]);
    }
}

/// The process id, as the host sees it, and the name of the job's thread with this id in the jail.
fn identify(cgroup: &Cgroup, thread: u32) -> Option<(u32, String)> {
    // A job with very many threads gets a record without them, rather than a slow supervisor.
    const MOST_THREADS: usize = 256;
    let threads = fs::read_to_string(cgroup.path().join("cgroup.threads")).ok()?;
    threads.lines().rev().take(MOST_THREADS).find_map(|id| {
        let status = fs::read(Path::new("/proc").join(id).join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
        field("NSpid:\t")?.split('\t').nth(1).filter(|inner| inner.parse() == Ok(thread))?;
        Some((field("Tgid:\t")?.parse().ok()?, field("Name:\t")?.to_owned()))
    })
}

fn describe(trip: &Trip) -> String {
    let cause = match (trip.budget.as_str(), trip.run) {
        ("log", _) => "its log cannot be written".to_owned(),
        (budget, true) => format!("its run's `{budget}` budget is spent"),
        (budget, false) => format!("its `{budget}` budget is spent"),
    };
    let effect = match trip.action {
        OnTrip::Block => "it runs on with no network",
        OnTrip::Freeze => "it is frozen until you end it, with Ctrl-C or SIGTERM",
        OnTrip::Kill => "it is killed",
    };
    format!("the job has tripped: {cause}, and {effect}")
}
