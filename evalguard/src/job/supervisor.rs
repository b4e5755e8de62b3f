//! A process that guards jobs.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use evalguard_common::maps::{Span, Table};
use parking_lot::{Mutex, RwLock};
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use super::home::{AGENT, Home};
use super::{Job, JobSpec, News, blocking, budget, store};
use crate::audit::Writer;
use crate::gateway::Gateway;
use crate::kernel::{Entries, Maps, Programs, Quota, Ring, Size};
use crate::policy::Policy;
use crate::record::Ending;
use crate::state::{Id, StateDir};
use crate::sys::{self, netns::Netns};

/// The most jobs that an agent guards at once.
const AGENT_JOBS: u32 = 2048;
/// How often folded events are collected, and budgets and cgroups are looked at.
const TICK: Duration = Duration::from_millis(200);
/// Freed memory is given back on one tick in this many.
const TRIM: u64 = 25;
/// How many events are read before other tasks get a turn.
const BATCH: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The installation's one agent. It takes up the jobs of the agent before it.
    Agent,
    /// One `run`, with one job. If it dies, the next supervisor to start kills that job.
    Run,
}

/// The loaded kernel programs, the log writer and the gateway, and the jobs that use them.
pub struct Supervisor {
    pub(super) state: StateDir,
    pub(super) home: Home,
    pub(super) maps: Arc<Maps>,
    pub(super) quota: Arc<Quota>,
    pub(super) writer: Writer,
    pub(super) gateway: Gateway,
    pub(super) news: broadcast::Sender<News>,
    /// For the first listener, who must also hear of the jobs that ended during `open`.
    early_news: Mutex<Option<broadcast::Receiver<News>>>,
    /// `None` in one that only ends a dead `run`'s job.
    programs: Option<Programs>,
    ring: Mutex<Ring>,
    jobs: RwLock<Jobs>,
    tables: AtomicU32,
    node: Mutex<NodeAddresses>,
    stopped: CancellationToken,
}

#[derive(Default)]
struct Jobs {
    by_serial: HashMap<u64, Arc<Job>>,
    by_id: HashMap<Id, Arc<Job>>,
    free_slots: BTreeSet<u32>,
}

struct NodeAddresses {
    entries: Entries,
    addresses: Vec<IpAddr>,
    read: Option<Instant>,
}

impl Supervisor {
    pub async fn open(state: &StateDir, role: Role) -> Result<Arc<Self>> {
        ensure!(rustix::process::geteuid().is_root(), "guarding a job needs root: use sudo");
        state.create()?;
        sys::cgroup::mount()?;
        Netns::own()?;
        let name = match role {
            Role::Agent => AGENT.to_owned(),
            Role::Run => format!("run-{}", hex::encode(sys::random::<6>())),
        };
        let (abandoned, home) = {
            let locked = store::lock(state)?;
            (Home::abandoned(state, &locked)?, Home::claim(state, &name, &locked)?)
        };
        let home = home.with_context(|| format!("another agent is running on {}", state.path().display()))?;
        for home in abandoned {
            let name = home.name.clone();
            if let Err(error) = Self::bury(state, home).await {
                tracing::warn!("cannot clear up after the dead {name}: {error:#}");
            }
        }

        let stored = if role == Role::Agent { stored_jobs(state, &home)? } else { Vec::new() };
        let earlier = if stored.is_empty() { None } else { Home::maps(state, &home.name)? };
        let size = Size { jobs: if role == Role::Agent { AGENT_JOBS } else { 1 } };
        let runs = budget::open_runs(state, &store::lock(state)?)?;
        let (programs, maps) = Programs::load(size, &runs, earlier.as_ref())?;
        if role == Role::Agent
            && let Err(error) = programs.keep(&maps, &pin_name(state))
        {
            tracing::warn!(
                "cannot pin in /sys/fs/bpf, so counts last only while a guarded cgroup does: {error:#}"
            );
        }
        let this = Self::assemble(state, home, maps, Some(programs))?;
        this.take_up(stored).await?;
        this.listen()?;
        Ok(this)
    }

    /// Kills the job of a `run` that died, closes its log, and only then lets its programs go.
    async fn bury(state: &StateDir, home: Home) -> Result<()> {
        let mut stored = stored_jobs(state, &home)?;
        if stored.is_empty() {
            return home.remove(&store::lock(state)?);
        }
        let maps = match Home::maps(state, &home.name)? {
            Some(maps) => maps,
            None => {
                Programs::load(Size { jobs: 1 }, &budget::open_runs(state, &store::lock(state)?)?, None)?.1
            }
        };
        for job in &mut stored {
            job.ending.get_or_insert(Ending::Orphaned);
        }
        let this = Self::assemble(state, home, maps, None)?;
        this.take_up(stored).await?;
        this.stop().await
    }

    fn assemble(state: &StateDir, home: Home, maps: Maps, programs: Option<Programs>) -> Result<Arc<Self>> {
        home.note_maps(&maps)?;
        let (maps, quota) = (Arc::new(maps), Arc::<Quota>::default());
        let (news, early_news) = broadcast::channel(2 * maps.jobs.len().max(32));
        let free_slots = (0..maps.size().jobs).collect();
        let entries = Entries::new(&maps, &quota, Table::NODE);
        Ok(Arc::new(Self {
            state: state.clone(),
            home,
            writer: Writer::open(state)?,
            gateway: Gateway::new(state)?,
            news,
            early_news: Mutex::new(Some(early_news)),
            programs,
            ring: Mutex::new(Ring::open(&maps)?),
            jobs: RwLock::new(Jobs { free_slots, ..Jobs::default() }),
            tables: AtomicU32::new(1),
            node: Mutex::new(NodeAddresses { entries, addresses: Vec::new(), read: None }),
            stopped: CancellationToken::new(),
            maps,
            quota,
        }))
    }

    /// Goes on with stored jobs. One that cannot be served stays restricted, and the others go on.
    async fn take_up(self: &Arc<Self>, stored: Vec<store::StoredJob>) -> Result<()> {
        let mut tables = Entries::recover(&self.maps, &self.quota);
        if let Some(entries) = tables.remove(&Table::NODE) {
            self.node.lock().entries = entries;
        }
        let in_force = self.maps.jobs.iter().map(|job| Table(job.table.get() as u32));
        let last = tables.keys().copied().chain(in_force).map(Table::number).max();
        self.tables.store(last.unwrap_or(0) + 1, Ordering::Relaxed);

        let mut jobs = Vec::new();
        for job in stored {
            self.jobs.write().free_slots.remove(&job.slot);
            let id = job.spec.id.clone();
            match Job::resume(self, job, &mut tables) {
                Ok(job) => jobs.push(self.enrol(job)),
                Err(error) => tracing::error!("job {id} stays restricted, but cannot be served: {error:#}"),
            }
        }
        tables.values_mut().for_each(Entries::clear);
        for job in jobs {
            if let Err(error) = job.carry_on().await {
                tracing::error!("job {}: {error:#}", job.id());
            }
        }
        Ok(())
    }

    fn listen(self: &Arc<Self>) -> Result<()> {
        let ring = sys::readable(self.maps.ring_fd()?)?;
        let this = Arc::downgrade(self);
        let hear = async move {
            while let Ok(mut ready) = ring.readable().await {
                ready.clear_ready();
                while this.upgrade().is_some_and(|this| this.hear(BATCH)) {
                    tokio::task::yield_now().await;
                }
            }
        };
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(hear));
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(Self::tick(Arc::downgrade(self))));
        Ok(())
    }

    async fn tick(this: Weak<Self>) {
        for round in 0_u64.. {
            tokio::time::sleep(TICK).await;
            let Some(this) = this.upgrade() else { return };
            let jobs = this.jobs();
            jobs.iter().for_each(|job| job.tick(round, jobs.len() as u64));
            if (round + 1).is_multiple_of(TRIM) {
                sys::heap::trim();
            }
        }
    }

    /// Reads up to `most` events into their jobs' logs, and says whether more may wait.
    fn hear(&self, most: usize) -> bool {
        let mut ring = self.ring.lock();
        let mut touched = HashMap::new();
        let mut count = 0;
        for heard in ring.by_ref().take(most) {
            count += 1;
            if let Some(job) = self.jobs.read().by_serial.get(&heard.event.serial) {
                job.kernel().queued.subtract(1);
                touched.entry(heard.event.serial).or_insert_with(|| job.clone()).hear(heard);
            }
        }
        drop(ring);
        touched.values().for_each(Job::review);
        count == most
    }

    /// Reads every event that is in the ring now.
    pub(super) fn drain(&self) {
        self.hear(Size::RING_EVENTS);
    }

    /// A directory of this supervisor's own, which goes when it does. A `run` serves the API on
    /// `api.sock` in it.
    pub fn directory(&self) -> &Path {
        &self.home.path
    }

    /// Opens the job's log and budgets. Nothing is guarded until [`Job::cover`].
    pub async fn start(self: &Arc<Self>, spec: JobSpec) -> Result<Arc<Job>> {
        ensure!(!self.stopped.is_cancelled(), "evalguard is stopping");
        let limit = self.maps.size().jobs;
        let slot = self.jobs.write().free_slots.pop_first();
        let slot = slot.with_context(|| format!("the node has its limit of {limit} live jobs"))?;
        let this = self.clone();
        blocking(move || {
            let job = Job::start(&this, spec, slot)
                .inspect_err(|_| _ = this.jobs.write().free_slots.insert(slot))?;
            Ok(this.enrol(job))
        })
        .await
    }

    /// A live job's copy of the policy, if one has it. A run's jobs mostly share one, and it can be large.
    pub(super) fn share(&self, policy: Arc<Policy>) -> Arc<Policy> {
        let mut others = self.jobs().into_iter().map(|job| job.terms.borrow().policy.clone());
        others.find(|other| *other == policy).unwrap_or(policy)
    }

    fn enrol(&self, job: Job) -> Arc<Job> {
        let (job, mut jobs) = (Arc::new(job), self.jobs.write());
        jobs.by_serial.insert(job.serial, job.clone());
        jobs.by_id.insert(job.id().clone(), job.clone());
        job
    }

    pub(super) fn forget(&self, job: &Job) {
        let mut jobs = self.jobs.write();
        jobs.by_serial.remove(&job.serial);
        jobs.by_id.remove(job.id());
        jobs.free_slots.insert(job.slot);
    }

    pub fn job(&self, id: &Id) -> Option<Arc<Job>> {
        self.jobs.read().by_id.get(id).cloned()
    }

    pub fn jobs(&self) -> Vec<Arc<Job>> {
        self.jobs.read().by_id.values().cloned().collect()
    }

    pub fn news(&self) -> broadcast::Receiver<News> {
        self.early_news.lock().take().unwrap_or_else(|| self.news.subscribe())
    }

    /// Stops supervising. Jobs that remain stay restricted, for the next supervisor to take up.
    pub async fn stop(&self) -> Result<()> {
        self.stopped.cancel();
        let suspended = futures_util::future::join_all(self.jobs().iter().map(Job::suspend)).await;
        let idle = std::mem::take(&mut *self.jobs.write()).free_slots.len() == self.maps.jobs.len();
        if idle {
            if self.home.name == AGENT {
                Programs::let_go(&pin_name(&self.state));
            }
            self.home.remove(&store::lock(&self.state)?)?;
        }
        suspended.into_iter().collect()
    }

    pub(super) fn programs(&self) -> Result<&Programs> {
        self.programs.as_ref().context("this supervisor only ends jobs")
    }

    /// A table that has no entries yet.
    pub(super) fn new_entries(&self, policy: &Policy) -> Entries {
        let number = self.tables.fetch_add(1, Ordering::Relaxed);
        Entries::new(&self.maps, &self.quota, Table::new(number, policy.network.open_web, policy.observe))
    }

    /// Reads the node's addresses again, at most once a second, and tells the kernel.
    pub(super) fn refresh_node_addresses(&self) -> Result<()> {
        let mut node = self.node.lock();
        if node.read.is_none_or(|read| read.elapsed() > Duration::from_secs(1)) {
            let addresses = Netns::own()?.addresses().context("cannot list the node's addresses")?;
            node.entries.set_span(Span::Local, addresses.iter().map(|&address| (0, address)))?;
            (node.addresses, node.read) = (addresses, Some(Instant::now()));
        }
        Ok(())
    }

    /// When in doubt, an address is the node's, and so not public.
    pub(super) fn is_node_address(&self, address: &IpAddr) -> bool {
        self.refresh_node_addresses().is_err() || self.node.lock().addresses.binary_search(address).is_ok()
    }
}

fn stored_jobs(state: &StateDir, home: &Home) -> Result<Vec<store::StoredJob>> {
    Ok(store::all_jobs(state)?.into_iter().filter(|job| job.supervisor == home.name).collect())
}

/// Tells one installation's pin from another's.
fn pin_name(state: &StateDir) -> String {
    format!("{:016x}", crate::kernel::meter_of(&state.path().to_string_lossy()))
}
