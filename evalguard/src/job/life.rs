//! A job: how it starts, is taken up after a crash, and changes its policy.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use evalguard_common::budget::Budgets;
use evalguard_common::maps::{JobState, Table};
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::access::Access;
use super::hearing::Account;
use super::review::Review;
use super::seat::Seat;
use super::store::{self, StoredJob, Tally};
use super::{JobSpec, SeatSpec, Status, Supervisor, blocking, budget, new_serial, survey};
use crate::audit::Log;
use crate::gateway::Terms;
use crate::kernel::{self, Entries};
use crate::policy::{CredentialSource, Policy};
use crate::record::{End, Ending, Event, Start};
use crate::secrets::{Sources, Vault};
use crate::state::Id;
use crate::sys;

pub struct Job {
    id: Id,
    pub(super) serial: u64,
    pub(super) slot: u32,
    pub(super) supervisor: Arc<Supervisor>,
    pub(super) log: Log,
    pub(super) stored: Mutex<StoredJob>,
    pub(super) access: Mutex<Access>,
    pub(super) seats: RwLock<Vec<Arc<Seat>>>,
    pub(super) terms: watch::Receiver<Arc<Terms>>,
    /// Dropped to make the gateway cut the job's connections.
    pub(super) terms_sender: Mutex<Option<watch::Sender<Arc<Terms>>>>,
    pub(super) account: Account,
    pub(super) review: Mutex<Review>,
    /// Held through each change to the job, so that they come one at a time.
    pub(super) turn: tokio::sync::Mutex<()>,
    /// Set once the slot in the kernel is no longer this job's.
    pub(super) last_status: std::sync::OnceLock<Box<Status>>,
}

impl Job {
    pub(super) fn start(supervisor: &Arc<Supervisor>, mut spec: JobSpec, slot: u32) -> Result<Self> {
        let state = &supervisor.state;
        ensure!(!store::job_path(state, &spec.id).exists(), store::taken(&spec.id));
        spec.policy = supervisor.share(spec.policy);
        let seed = sys::random();
        let vault = open_vault(&spec, &seed)?;
        let log = supervisor.writer.create(&spec.id, spec.log.as_deref(), spec.owner, start_record(&spec))?;
        spec.log = Some(log.path());
        let stored = StoredJob {
            spec: Arc::new(spec),
            supervisor: supervisor.home.name.clone(),
            serial: new_serial(),
            slot,
            seed,
            started: Timestamp::now(),
            seats: Vec::new(),
            guarded: false,
            ending: None,
        };
        let job = Self::assemble(supervisor, stored.clone(), log, vault);
        job.fill_slot(Tally::default());
        let opened = store::create(state, &stored).and_then(|()| {
            let opened = job.enforce(&stored.spec, stored.started);
            opened.inspect_err(|_| _ = job.erase(&stored.spec))
        });
        if let Err(error) = opened {
            job.kernel().serial.set(0);
            let _ = job.log.close(End { counters: Default::default(), ending: Ending::Failed, status: None });
            return Err(error);
        }
        Ok(job)
    }

    /// Takes up a stored job. [`Self::carry_on`] comes next, once events can find it.
    pub(super) fn resume(
        supervisor: &Arc<Supervisor>,
        mut stored: StoredJob,
        tables: &mut HashMap<Table, Entries>,
    ) -> Result<Self> {
        let (id, slot) = (stored.spec.id.clone(), stored.slot as usize);
        let kernel = supervisor.maps.jobs.get(slot).context("its slot is past the end of the map")?;
        // A job that was ending has cleared its serial number, but not yet its counts.
        let kept =
            kernel.serial.get() == stored.serial || (stored.ending.is_some() && kernel.seed.get() != 0);
        let mut cause = String::from(match kept {
            true => "evalguard was not running; the job stayed restricted",
            false => "evalguard was not running, and the kernel no longer has the job's last events",
        });
        let path = stored.spec.log.clone().context("it has no log")?;
        let (log, resumed) = match supervisor.writer.resume(&id, &path) {
            Ok((log, resumed)) => (log, Some(resumed)),
            Err(error) => {
                cause = format!("the job's earlier log cannot be continued: {error:#}");
                let spec = Arc::make_mut(&mut stored.spec);
                let log = supervisor.writer.create(
                    &id,
                    None,
                    spec.owner,
                    Start { late: true, ..start_record(spec) },
                )?;
                spec.log = Some(log.path());
                (log, None)
            }
        };
        log.event(Event::Gap { cause });

        let vault = match stored.ending.is_none().then(|| open_vault(&stored.spec, &stored.seed)) {
            Some(Ok(vault)) => vault,
            failed => {
                if let Some(Err(error)) = failed {
                    log.event(Event::Notice {
                        message: format!("its tokens no longer work: {error:#}"),
                        host: None,
                    });
                }
                Vault::new(
                    &Policy::default(),
                    &Sources { seed: &stored.seed, read: &|_| Ok(None), accepted: &[] },
                )?
            }
        };
        let job = Self::assemble(supervisor, stored.clone(), log, vault);
        if kept {
            if let Some(entries) = tables.remove(&Table(kernel.table.get() as u32)) {
                job.access.lock().entries = entries;
            }
        } else {
            let tally = store::read(&store::tally_path(&supervisor.state, &id));
            job.fill_slot(tally.unwrap_or_default().unwrap_or_default());
        }
        job.access.lock().name_meters();
        job.account.resume(job.kernel(), resumed.as_ref(), kept);
        job.review.lock().resume(resumed.is_some_and(|resumed| resumed.has_trip));
        Ok(job)
    }

    /// Serves a resumed job again, or finishes ending it.
    pub(super) async fn carry_on(self: &Arc<Self>) -> Result<()> {
        let stored = self.stored.lock().clone();
        *self.seats.write() = stored.seats.iter().filter_map(|seat| Seat::find(seat).map(Arc::new)).collect();
        let nothing_left = self.seats.read().is_empty() && !stored.spec.outlives_cgroups;
        let finished = if stored.guarded { Ending::Finished } else { Ending::Failed };
        if let Some(ending) = stored.ending.or(nothing_left.then_some(finished)) {
            return self.end(ending, None).await.map(drop);
        }
        // The policy may have been stored a moment before the crash, and be in neither log nor kernel.
        self.enforce(&stored.spec, stored.started)?;
        self.reconcile();
        self.log.event(policy_record(&stored.spec.policy));
        self.reseat().await
    }

    fn assemble(supervisor: &Arc<Supervisor>, stored: StoredJob, log: Log, vault: Vault) -> Self {
        let policy = stored.spec.policy.clone();
        let (sender, terms) = watch::channel(Arc::new(Terms { policy: policy.clone(), vault }));
        Self {
            id: stored.spec.id.clone(),
            serial: stored.serial,
            slot: stored.slot,
            supervisor: supervisor.clone(),
            log,
            stored: Mutex::new(stored),
            access: Mutex::new(Access::new(supervisor.new_entries(&policy), policy)),
            seats: RwLock::default(),
            terms,
            terms_sender: Mutex::new(Some(sender)),
            account: Account::default(),
            review: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
            last_status: std::sync::OnceLock::new(),
        }
    }

    /// Makes the slot this job's. Its table is still empty, so it allows nothing.
    fn fill_slot(&self, tally: Tally) {
        let kernel = self.kernel();
        kernel::release_folds(&self.supervisor.maps, kernel, self.serial);
        for counter in
            [&kernel.run, &kernel.attempts, &kernel.lost, &kernel.lost_logged, &kernel.queued, &kernel.doomed]
        {
            counter.set(0);
        }
        tally.restore(&kernel.ledger);
        kernel.table.set(self.access.lock().entries.table.0.into());
        kernel.seed.set(new_serial());
        kernel.serial.set(self.serial);
    }

    /// Puts a policy's budgets and rules in the kernel.
    fn enforce(&self, spec: &JobSpec, started: Timestamp) -> Result<()> {
        let supervisor = &self.supervisor;
        supervisor.refresh_node_addresses()?;
        self.kernel().run.set(budget::join_run(
            &supervisor.state,
            &supervisor.maps.runs,
            spec,
            &spec.policy,
        )?);
        self.swap_table(&spec.policy)?;
        budget::set_limits(&self.kernel().ledger, &spec.policy.budget, started);
        Ok(())
    }

    /// Swaps the policy in one step, and cuts what the new one forbids. Counters carry on.
    pub async fn apply(self: &Arc<Self>, policy: Policy, name: Option<String>) -> Result<()> {
        let _turn = self.take_turn().await?;
        let this = self.clone();
        blocking(move || {
            let before = this.stored.lock().clone();
            let policy = this.supervisor.share(policy.into());
            let spec = Arc::new(JobSpec { policy, policy_name: name, ..(*before.spec).clone() });
            let vault = open_vault(&spec, &before.seed)?;
            // What happened under the old policy comes first in the log.
            this.collect();
            this.store(|stored| stored.spec = spec.clone())?;
            if let Err(error) = this.enforce(&spec, before.started) {
                let _ = this.store(|stored| stored.spec = before.spec);
                return Err(error);
            }
            this.offer_terms(spec.policy.clone(), vault);
            this.log.event(policy_record(&spec.policy));
            this.sweep()
        })
        .await?;
        let seat = self.seats.read().first().cloned();
        if let Some(place) = seat.and_then(|seat| seat.place()) {
            place.foresee(std::time::Duration::ZERO).await;
        }
        Ok(())
    }

    /// Lets the gateway pass more values of variables that `[env] accept` names.
    pub fn accept(&self, mut values: Vec<String>) -> Result<()> {
        values.retain(|value| !self.spec().accepted.contains(value));
        if !values.is_empty() {
            self.store(|stored| Arc::make_mut(&mut stored.spec).accepted.extend(values))?;
            let stored = self.stored.lock();
            self.offer_terms(stored.spec.policy.clone(), open_vault(&stored.spec, &stored.seed)?);
        }
        Ok(())
    }

    /// Notes a way of escape that the policy tolerates, found after the job started.
    pub fn tolerate(&self, escape: String) -> Result<()> {
        if !self.spec().tolerated.contains(&escape) {
            self.notice(None, format!("the job has a way of escape that its policy tolerates: {escape}"));
            self.store(|stored| Arc::make_mut(&mut stored.spec).tolerated.push(escape))?;
        }
        Ok(())
    }

    fn offer_terms(&self, policy: Arc<Policy>, vault: Vault) {
        if let Some(sender) = &*self.terms_sender.lock() {
            let vault = vault.succeeding(&sender.borrow().vault);
            sender.send_replace(Arc::new(Terms { policy, vault }));
        }
    }

    /// Waits until no other change is under way, and fails if the job has ended.
    pub(super) async fn take_turn(&self) -> Result<tokio::sync::MutexGuard<'_, ()>> {
        let turn = self.turn.lock().await;
        ensure!(
            self.stored.lock().ending.is_none() && self.last_status.get().is_none(),
            "job {} has ended",
            self.id
        );
        Ok(turn)
    }

    /// Changes the job's record, on disk and then in memory.
    pub(super) fn store(&self, change: impl FnOnce(&mut StoredJob)) -> Result<()> {
        let mut stored = self.stored.lock();
        ensure!(self.last_status.get().is_none(), "job {} has ended", self.id);
        let mut changed = stored.clone();
        change(&mut changed);
        store::write(&store::job_path(&self.supervisor.state, &self.id), &changed)?;
        *stored = changed;
        Ok(())
    }

    pub(super) fn kernel(&self) -> &JobState {
        &self.supervisor.maps.jobs[self.slot as usize]
    }

    pub(super) fn budgets(&self) -> Budgets<'_> {
        self.supervisor.maps.budgets(self.kernel())
    }

    pub fn id(&self) -> &Id {
        &self.id
    }

    pub fn spec(&self) -> Arc<JobSpec> {
        self.stored.lock().spec.clone()
    }

    pub fn seats(&self) -> Vec<SeatSpec> {
        self.stored.lock().seats.iter().map(|seat| seat.spec.clone()).collect()
    }

    /// The variables that hold the job's minted tokens.
    pub fn tokens(&self) -> Vec<(String, String)> {
        self.terms.borrow().vault.environment()
    }

    pub fn status(&self) -> Status {
        let stored = self.stored.lock().clone();
        let live = survey::status(&self.supervisor.state, &stored, Some(&self.supervisor.maps), true);
        self.last_status.get().map_or(live, |last| (**last).clone())
    }
}

fn start_record(spec: &JobSpec) -> Start {
    Start {
        policy: spec.policy.clone(),
        digest: spec.policy.digest(),
        source: spec.source,
        run: spec.run.clone(),
        node: rustix::system::uname().nodename().to_string_lossy().into_owned(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        labels: spec.labels.clone(),
        tolerated: spec.tolerated.clone(),
        late: spec.late,
    }
}

fn policy_record(policy: &Arc<Policy>) -> Event {
    Event::Policy { policy: policy.clone(), digest: policy.digest() }
}

fn open_vault(spec: &JobSpec, seed: &[u8; 32]) -> Result<Vault> {
    /// No credential is longer, and a path such as /dev/zero must not be read to its end.
    const MOST: u64 = 64 << 10;
    let read = |source: &CredentialSource| match source {
        CredentialSource::Env(name) => {
            Ok(std::env::var(name).ok().or_else(|| spec.caller_env.get(name).cloned()))
        }
        CredentialSource::File(path) => std::fs::File::open(path)
            .and_then(|file| std::io::read_to_string(std::io::Read::take(file, MOST)))
            .map(Some)
            .with_context(|| format!("cannot read the credential in {}", path.display())),
    };
    Vault::new(&spec.policy, &Sources { seed, read: &read, accepted: &spec.accepted })
}
