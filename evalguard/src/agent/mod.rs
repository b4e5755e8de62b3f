//! The node agent: one supervisor with many jobs, behind an API.

mod api;
pub mod attach;
mod config;
pub mod delegate;
mod ended;
pub mod escape;
pub mod jobs;
mod metrics;
mod monitor;
pub mod policies;
mod readiness;
pub mod runs;
pub mod trust;
mod unguarded;

use std::fs::File;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::broadcast::{self, error::TryRecvError};
use tokio::task::{JoinSet, spawn_blocking};
use tokio_util::task::AbortOnDropHandle;

pub use api::{Access, Api, Call, Client, Peer, Refusal, Unreachable};
pub use config::Config;
pub use monitor::About;
pub use readiness::Condition;
pub use unguarded::{Unguarded, UnguardedList};

use self::api::Socket;
use self::ended::Ended;
use self::metrics::Metrics;
use self::readiness::Readiness;
use crate::job::{self, News, Role, Status, Supervisor};
use crate::policy::{Check, Loaded};
use crate::state::{Id, StateDir};

/// The name of a `run`'s socket in its supervisor's directory.
const RUN_SOCKET: &str = "api.sock";

pub struct Agent {
    state: StateDir,
    config: Config,
    supervisor: Arc<Supervisor>,
    readiness: Readiness,
    unguarded: UnguardedList,
    ended: Ended,
    metrics: Metrics,
    /// News that has not been acted on yet.
    news: Mutex<broadcast::Receiver<News>>,
    tasks: Mutex<JoinSet<()>>,
    /// Bound before the jobs are taken up, so that early callers wait rather than fail.
    socket: Mutex<Option<Socket>>,
    monitor: Mutex<Option<TcpListener>>,
    /// Held by the installation's one agent. A `run` has none.
    lock: Option<File>,
}

impl Agent {
    /// Takes up the jobs of the agent before this one.
    pub async fn open(state: StateDir, config: Config) -> Result<Arc<Self>> {
        ensure!(rustix::process::geteuid().is_root(), "the agent needs root: run it with sudo");
        state.create()?;
        if config.policy_dir.exists() {
            trust::check(&config.policy_dir).context("cannot use the policy directory")?;
        }
        let lock = File::create(state.keys().join("agent.lock"))?;
        ensure!(lock.try_lock().is_ok(), "another agent is running on {}", state.path().display());
        let socket = Socket::bind(&state.agent_socket(), config.group_id()?)?;
        let monitor = match config.metrics {
            Some(address) => Some(
                TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?,
            ),
            None => None,
        };
        config.announce(&state)?;
        raise_descriptor_limit();
        let supervisor = Supervisor::open(&state, Role::Agent).await?;
        let agent = Self::new(state, config, supervisor, Some(lock));
        *agent.socket.lock() = Some(socket);
        *agent.monitor.lock() = monitor;
        Ok(agent)
    }

    fn new(state: StateDir, config: Config, supervisor: Arc<Supervisor>, lock: Option<File>) -> Arc<Self> {
        Arc::new(Self {
            config,
            readiness: Readiness::default(),
            unguarded: UnguardedList::default(),
            ended: Ended::new(&state),
            news: Mutex::new(supervisor.news()),
            metrics: Metrics::new(&supervisor),
            tasks: Mutex::default(),
            socket: Mutex::default(),
            monitor: Mutex::default(),
            lock,
            supervisor,
            state,
        })
    }

    /// The agent's own routes, for other modules to add to.
    pub fn api(self: &Arc<Self>) -> Api {
        let mut api = Api::default();
        jobs::add_routes(self, &mut api);
        delegate::add_route(self, &mut api);
        monitor::add_routes(self, &mut api);
        attach::serve(self, &mut api);
        api
    }

    /// Serves until SIGTERM or SIGINT. The jobs stay restricted, for the next agent.
    pub async fn serve(self: &Arc<Self>, api: Api) -> Result<()> {
        let socket = self.socket.lock().take().context("the agent is serving already")?;
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        self.spawn("news", Arc::clone(self).follow_news());
        if let Some(listener) = self.monitor.lock().take() {
            self.spawn("metrics", monitor::serve(Arc::clone(self), listener));
        }
        if let Err(error) = tell_systemd("READY=1") {
            tracing::warn!("cannot tell systemd that the agent is ready: {error}");
        }
        let (jobs, path) = (self.supervisor.jobs().len(), self.state.agent_socket());
        tracing::info!("listening on {}, with {jobs} jobs taken up", path.display());
        tokio::select! {
            never = socket.serve(api) => match never {},
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping; the jobs stay restricted");
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
        let stopped = self.supervisor.stop().await;
        self.catch_up();
        stopped
    }

    pub fn state(&self) -> &StateDir {
        &self.state
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn supervisor(&self) -> &Arc<Supervisor> {
        &self.supervisor
    }

    pub fn unguarded(&self) -> &UnguardedList {
        &self.unguarded
    }

    /// A policy of the policy directory, read afresh.
    pub fn policy(&self, name: &str, check: Option<Check>) -> Result<Loaded> {
        policies::load_named(&self.config.policy_dir, name, check)
    }

    pub fn policy_names(&self) -> Vec<String> {
        policies::names(&self.config.policy_dir)
    }

    /// Adds a condition of readiness. It starts unmet.
    pub fn condition(&self, name: &'static str) -> Condition {
        self.readiness.add(name)
    }

    /// Runs a task until the agent stops. If it fails, the agent is no longer ready.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = Result<()>> + Send + 'static) {
        let readiness = self.readiness.clone();
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move {
            if let Err(error) = task.await {
                tracing::error!("{name}: {error:#}");
                readiness.add(name).unmet(error);
            }
        });
    }

    /// Makes a route's handler of a function that also takes the agent.
    pub fn handler<F, H>(self: &Arc<Self>, handler: H) -> impl Fn(Call) -> F + use<F, H>
    where
        H: Fn(Arc<Self>, Call) -> F,
    {
        let agent = Arc::clone(self);
        move |call| handler(Arc::clone(&agent), call)
    }

    fn is_run(&self) -> bool {
        self.lock.is_none()
    }

    /// Every live job of the installation, and what should be one and is not.
    async fn statuses(&self) -> Result<Vec<Status>> {
        let state = self.state.clone();
        let mut statuses = spawn_blocking(move || job::survey(&state)).await??;
        statuses.extend(self.unguarded.statuses());
        statuses.sort_by(|a, b| a.job.cmp(&b.job));
        Ok(statuses)
    }

    fn ended(&self, job: &Id) -> Option<Status> {
        self.catch_up();
        self.ended.get(job)
    }

    /// Acts on the news so far. Readers call this too, so a job that has just ended is never missed.
    fn catch_up(&self) {
        let mut news = self.news.lock();
        loop {
            match news.try_recv() {
                Ok(News::Ended(status)) => {
                    self.metrics.ended(&status, &self.supervisor);
                    if let Err(error) = self.ended.insert(&status) {
                        tracing::warn!("job {}: cannot keep its final status: {error:#}", status.job);
                    }
                }
                Ok(News::Tripped(job, trip)) => {
                    self.metrics.tripped(&trip);
                    tracing::warn!("job {job}: tripped on {}", trip.budget);
                }
                Ok(News::FirstDenial(..)) => {}
                Err(TryRecvError::Lagged(count)) => {
                    tracing::warn!("missed {count} pieces of news about jobs")
                }
                Err(TryRecvError::Empty | TryRecvError::Closed) => return,
            }
        }
    }

    async fn follow_news(self: Arc<Self>) -> Result<()> {
        let mut bell = self.supervisor.news();
        for heard in 0_u64.. {
            self.catch_up();
            if heard % 1024 == 0 {
                let ended = Ended::new(&self.state);
                spawn_blocking(move || ended.prune());
            }
            if matches!(bell.recv().await, Err(broadcast::error::RecvError::Closed)) {
                break;
            }
        }
        Ok(())
    }
}

/// Each job holds about ten descriptors, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    let hard = getrlimit(Resource::Nofile).maximum;
    // Raising the hard limit needs SYS_RESOURCE, which the agent can do without.
    for limit in [hard, hard.max(Some(1 << 20))] {
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    }
}

/// sd_notify(3).
fn tell_systemd(message: &str) -> std::io::Result<()> {
    let Ok(name) = std::env::var("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address).map(drop)
}

/// The API of one `run`, served for as long as this lives.
pub struct RunApi {
    agent: Arc<Agent>,
    _server: AbortOnDropHandle<std::convert::Infallible>,
}

/// Serves the routes for jobs on a `run`'s own socket, to root alone. Members come through the agent.
pub fn serve_run(state: &StateDir, supervisor: &Arc<Supervisor>) -> Result<RunApi> {
    let socket = Socket::bind(&supervisor.directory().join(RUN_SOCKET), None)?;
    // A fault in the agent's file is no reason to refuse a run, which needs it only for policy names.
    let config = Config::of_installation(state).unwrap_or_default();
    let agent = Agent::new(state.clone(), config, Arc::clone(supervisor), None);
    let mut api = Api::default();
    jobs::add_routes(&agent, &mut api);
    Ok(RunApi { agent, _server: AbortOnDropHandle::new(tokio::spawn(socket.serve(api))) })
}

impl Drop for RunApi {
    /// Leaves the job's final status for the agent, if the installation has ever had one.
    fn drop(&mut self) {
        if self.agent.state.keys().join("agent.lock").exists() {
            self.agent.catch_up();
        }
    }
}
