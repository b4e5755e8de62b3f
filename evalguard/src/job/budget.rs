//! A policy's budgets as ledgers in the kernel, and the ledgers that runs share.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result};
use evalguard_common::budget::{Budgets, GRACE_NS, Ledger, Limit};
use evalguard_common::maps::JobState;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::JobSpec;
use super::store::{self, Tally};
use crate::kernel::{MapIds, Runs, Size};
use crate::policy::{Budget, Policy};
use crate::record::{Counters, Trip};
use crate::state::{Id, StateDir};
use crate::sys;

fn counted_limits(budget: &Budget) -> [Option<u64>; 5] {
    [budget.connects, budget.requests, budget.sent, budget.received, budget.denials]
}

pub fn elapsed_ms(since: Timestamp) -> u64 {
    Timestamp::now().duration_since(since).as_millis().try_into().unwrap_or(0)
}

/// Sets a ledger's limits. Its counts, and a trip, stay.
pub fn set_limits(ledger: &Ledger, budget: &Budget, started: Timestamp) {
    for (value, limit) in counted_limits(budget).into_iter().zip(Limit::ALL) {
        ledger.limit(limit).set(value.unwrap_or(u64::MAX));
    }
    let left = budget.duration_ms.map_or(u64::MAX, |ms| ms.saturating_sub(elapsed_ms(started)));
    let deadline = sys::since_boot().saturating_add(left.saturating_mul(1_000_000));
    ledger.limit(Limit::Duration).set(deadline);
    // The kernel cuts at the deadline by itself, even if nobody is there to see it pass.
    let cut_at = ledger.cut_at.get();
    if ledger.tripped.get() == 0 {
        ledger.cut_at.replace(cut_at, deadline.saturating_add(GRACE_NS));
    }
}

pub fn counters(job: &JobState) -> Counters {
    let used = |limit| job.ledger.used(limit).get();
    Counters {
        connects: used(Limit::Connects),
        requests: used(Limit::Requests),
        denials: used(Limit::Denials),
        sent: used(Limit::Sent),
        received: used(Limit::Received),
        lost: job.lost.get() + job.lost_logged.get(),
    }
}

/// What has tripped, if anything has.
pub fn trip(state: &StateDir, budgets: Budgets<'_>, spec: &JobSpec) -> Option<Trip> {
    if !budgets.is_tripped(sys::since_boot()) {
        return None;
    }
    let (ledger, budget, run) = match (budgets.job.trip_cause(), budgets.run, &spec.run) {
        (None, Some(ledger), Some(id)) => {
            let stored = store::read::<Run>(&run_path(state, id)).ok().flatten();
            (ledger, stored.map_or(spec.policy.run_budget, |run| run.budget), true)
        }
        _ => (budgets.job, spec.policy.budget, false),
    };
    let cause = ledger.trip_cause()?;
    let counted = ledger.limit(cause).get();
    let (name, limit) = match cause {
        Limit::Connects => ("connects", counted),
        Limit::Requests => ("requests", counted),
        Limit::Sent => ("sent", counted),
        Limit::Received => ("received", counted),
        Limit::Denials => ("denials", counted),
        Limit::Duration => ("duration", budget.duration_ms.unwrap_or(0).div_ceil(1000)),
        Limit::Log => ("log", 0),
    };
    Some(Trip { budget: name.to_owned(), limit, run, action: budget.on_trip })
}

/// `runs/ID.json`. It outlives the run's jobs if it has a limit, since more may come.
#[derive(Serialize, Deserialize)]
struct Run {
    started: Timestamp,
    /// The strictest of its jobs' run budgets.
    budget: Budget,
    /// Its place in `RUNS`, while that slot has this serial number.
    slot: usize,
    serial: u64,
    jobs: BTreeSet<Id>,
    /// As of when a job last left.
    tally: Tally,
}

fn run_path(state: &StateDir, id: &Id) -> PathBuf {
    state.runs().join(format!("{id}.json"))
}

/// The installation's map of runs. It is made anew when no supervisor and no job holds it.
pub fn open_runs(state: &StateDir, _: &store::Locked) -> Result<Runs> {
    let path = state.runs().join("_map.json");
    let ids: Option<MapIds> = store::read(&path).unwrap_or_default();
    if let Some((_, map)) =
        ids.map(|ids| ids.open()).transpose()?.flatten().and_then(|mut maps| maps.pop_first())
    {
        return Ok(Runs::new(map)?);
    }
    let runs = Runs::create(Size::RUNS).context("cannot make a kernel map; this needs root")?;
    store::write(&path, &MapIds::of([("RUNS", runs.map.id)])?)?;
    Ok(runs)
}

/// Puts a job under its run's budget, which it can only tighten. Gives the value of `JobState::run`.
pub fn join_run(state: &StateDir, runs: &Runs, spec: &JobSpec, policy: &Policy) -> Result<u64> {
    let Some(id) = &spec.run else { return Ok(0) };
    let _locked = store::lock(state)?;
    let path = run_path(state, id);
    let mut run = store::read(&path)?.unwrap_or_else(|| Run {
        started: Timestamp::now(),
        budget: Budget::default(),
        slot: 0,
        serial: 0,
        jobs: BTreeSet::new(),
        tally: Tally::default(),
    });
    run.budget = strictest(run.budget, policy.run_budget);
    run.jobs.insert(spec.id.clone());
    let placed = run.serial != 0 && runs.get(run.slot).is_some_and(|slot| slot.serial.get() == run.serial);
    if !placed {
        let free = runs.iter().position(|slot| slot.serial.get() == 0);
        run.slot = free.with_context(|| format!("the node has its limit of {} live runs", Size::RUNS))?;
        run.serial = super::new_serial();
        run.tally.restore(&runs[run.slot].ledger);
    }
    store::write(&path, &run)?;
    set_limits(&runs[run.slot].ledger, &run.budget, run.started);
    runs[run.slot].serial.set(run.serial);
    Ok(run.slot as u64 + 1)
}

/// Stores the run's counts, and frees its ledger if this was its last job.
pub fn leave_run(state: &StateDir, runs: &Runs, spec: &JobSpec) -> Result<()> {
    let Some(id) = &spec.run else { return Ok(()) };
    let _locked = store::lock(state)?;
    let path = run_path(state, id);
    let Some(mut run) = store::read::<Run>(&path)? else { return Ok(()) };
    run.jobs.remove(&spec.id);
    let slot = runs.get(run.slot).filter(|slot| slot.serial.get() == run.serial);
    if let Some(slot) = slot {
        run.tally = Tally::of(&slot.ledger);
    }
    let unlimited = Budget { on_trip: run.budget.on_trip, ..Budget::default() };
    if run.jobs.is_empty() && run.budget == unlimited {
        std::fs::remove_file(path)?;
    } else {
        store::write(&path, &run)?;
    }
    if let Some(slot) = slot.filter(|_| run.jobs.is_empty()) {
        slot.serial.set(0);
    }
    Ok(())
}

fn strictest(a: Budget, b: Budget) -> Budget {
    let least = |a: Option<u64>, b: Option<u64>| a.into_iter().chain(b).min();
    Budget {
        connects: least(a.connects, b.connects),
        requests: least(a.requests, b.requests),
        sent: least(a.sent, b.sent),
        received: least(a.received, b.received),
        denials: least(a.denials, b.denials),
        duration_ms: least(a.duration_ms, b.duration_ms),
        on_trip: a.on_trip.max(b.on_trip),
    }
}
