//! Every job of an installation, read from the state directory and the kernel.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::home::Home;
use super::store::{self, StoredJob};
use super::{State, Status, budget};
use crate::kernel::{self, Maps};
use crate::state::{Id, StateDir};
use crate::sys::cgroup::{self, Cgroup};

/// Every job of the installation, whoever supervises it. Needs root.
pub fn survey(state: &StateDir) -> Result<Vec<Status>> {
    let mut supervisors = HashMap::new();
    let mut found = Vec::new();
    for job in store::all_jobs(state)?.into_iter().filter(|job| job.guarded && job.ending.is_none()) {
        let (maps, lives) = match supervisors.entry(job.supervisor.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let lives = Home::is_lived_in(state, &job.supervisor, &store::lock(state)?);
                new.insert((Home::maps(state, &job.supervisor)?, lives))
            }
        };
        // A job that ended a moment ago has given up its slot.
        let status = status(state, &job, maps.as_ref(), *lives);
        if status.state != State::Unguarded || !*lives || is_stored(state, &job) {
            found.push(status);
        }
    }
    found.sort_by(|a, b| a.job.cmp(&b.job));
    Ok(found)
}

fn is_stored(state: &StateDir, job: &StoredJob) -> bool {
    let now = store::read::<StoredJob>(&store::job_path(state, &job.spec.id));
    now.is_ok_and(|now| now.is_some_and(|now| now.serial == job.serial && now.ending.is_none()))
}

/// A job shows as guarded only if the kernel says so for each of its cgroups.
pub(super) fn status(state: &StateDir, job: &StoredJob, maps: Option<&Maps>, supervised: bool) -> Status {
    let spec = &job.spec;
    let live = maps.and_then(|maps| {
        let slot = maps.jobs.get(job.slot as usize).filter(|slot| slot.serial.get() == job.serial)?;
        Some((maps, slot))
    });
    let trip = live.and_then(|(maps, slot)| budget::trip(state, maps.budgets(slot), spec));
    let covered = live.is_some_and(|(maps, _)| {
        let seats = job.seats.iter().filter(|seat| seat.proven);
        let mut cgroups = seats.filter_map(|seat| {
            Cgroup::open(&seat.spec.cgroup).ok().filter(|found| found.id() == seat.cgroup)
        });
        job.guarded && cgroups.all(|cgroup| kernel::carries(maps, &cgroup).unwrap_or(false))
    });
    Status {
        job: spec.id.clone(),
        state: match (covered, &trip) {
            (false, _) => State::Unguarded,
            (true, Some(_)) => State::Tripped,
            (true, None) if spec.policy.observe => State::Observing,
            (true, None) => State::Enforcing,
        },
        cgroup: job
            .seats
            .first()
            .and_then(|seat| cgroup::path_of(&seat.spec.cgroup).ok())
            .unwrap_or_default(),
        counters: live.map(|(_, slot)| budget::counters(slot)).unwrap_or_default(),
        run: spec.run.clone(),
        source: spec.source,
        owner: spec.owner,
        budget: spec.policy.budget,
        elapsed_ms: budget::elapsed_ms(job.started),
        trip,
        log: spec.log.clone(),
        labels: spec.labels.clone(),
        tolerated: spec.tolerated.clone(),
        supervised,
    }
}

/// The directory of the live supervisor of a job.
pub fn supervisor_of(state: &StateDir, id: &Id) -> Result<Option<PathBuf>> {
    let Some(job) = store::read::<StoredJob>(&store::job_path(state, id))? else { return Ok(None) };
    let lives = Home::is_lived_in(state, &job.supervisor, &store::lock(state)?);
    Ok(lives.then(|| state.supervisors().join(job.supervisor)))
}

/// The job of this installation, if any, whose cgroup is `cgroup`, above it or below it.
pub fn job_around(state: &StateDir, cgroup: &Path) -> Result<Option<Id>> {
    let near = |other: &Path| cgroup.starts_with(other) || other.starts_with(cgroup);
    let holds = |job: &StoredJob| {
        let mut seats = job.seats.iter().filter(|seat| near(&seat.spec.cgroup));
        seats.any(|seat| Cgroup::open(&seat.spec.cgroup).is_ok_and(|found| found.id() == seat.cgroup))
    };
    Ok(store::all_jobs(state)?.into_iter().find(holds).map(|job| job.spec.id.clone()))
}

/// Whether any installation guards this cgroup, itself or through an ancestor.
pub fn is_guarded(cgroup: &Path) -> Result<bool> {
    kernel::is_guarded(&Cgroup::open(cgroup)?)
}
