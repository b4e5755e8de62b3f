//! Keeping watch on a job: trips, connections to cut, and cgroups that went away.

use std::sync::Arc;

use anyhow::Result;
use evalguard_common::budget::Limit;
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::maps::{MapRules, Table};

use super::store::{self, Tally};
use super::{Job, News, budget};
use crate::policy::OnTrip;
use crate::record::Event;
use crate::sys::diag::{Connection, Diag};
use crate::sys::{self, cgroup::Cgroup};

/// Each job's counts are stored, and its cgroups looked at, on one tick in this many.
const SLOW: u64 = 5;
/// On a crowded node the cgroups take turns, this many jobs' at a tick.
const LOOKS: u64 = 50;

/// What has been done about the job's state so far.
#[derive(Default)]
pub struct Review {
    trip_logged: bool,
    /// What the trip does to the job's processes, once that has been done.
    action: Option<OnTrip>,
    cut: bool,
    sweeping: bool,
    stored: Tally,
}

impl Review {
    pub fn resume(&mut self, trip_logged: bool) {
        self.trip_logged = trip_logged;
    }

    pub fn froze(&self) -> bool {
        self.action == Some(OnTrip::Freeze)
    }
}

impl Job {
    pub(super) fn tick(self: &Arc<Self>, round: u64, jobs: u64) {
        self.harvest();
        self.review();
        let turn = round + u64::from(self.slot);
        if turn.is_multiple_of(SLOW) {
            self.store_tally();
        }
        if turn.is_multiple_of(SLOW.max(jobs / LOOKS)) {
            self.check_seats();
        }
    }

    /// Acts on what the kernel has done or found since the last time.
    pub(super) fn review(self: &Arc<Self>) {
        let (kernel, now) = (self.kernel(), sys::since_boot());
        let mut review = self.review.lock();
        if self.last_status.get().is_some() {
            return;
        }
        if self.log.failed() {
            kernel.ledger.trip(Limit::Log, now);
        }
        if review.action.is_none() && self.budgets().is_tripped(now) {
            // The attempts that led to the trip come before it in the log.
            drop(review);
            self.harvest();
            review = self.review.lock();
            self.act_on_trip(&mut review);
        }
        if !review.cut && self.budgets().is_cut(|| now) {
            review.cut = true;
            self.terms_sender.lock().take();
            kernel.doomed.add(1);
        }
        if !review.sweeping && kernel.doomed.get() != 0 {
            review.sweeping = true;
            let this = self.clone();
            tokio::task::spawn_blocking(move || {
                this.kernel().doomed.take();
                if let Err(error) = this.sweep() {
                    this.notice(None, format!("refused connections hang, and are not reset: {error:#}"));
                }
                this.review.lock().sweeping = false;
                this.review();
            });
        }
    }

    fn act_on_trip(&self, review: &mut Review) {
        let trip = budget::trip(&self.supervisor.state, self.budgets(), &self.spec());
        let Some(trip) = trip.filter(|_| review.action.is_none()) else { return };
        review.action = Some(trip.action);
        let seats = self.seats.read().clone();
        for seat in seats {
            if let Err(error) = punish(&seat.cgroup, trip.action)
                && seat.cgroup.exists()
            {
                self.notice(None, format!("the job is blocked, but its `on_trip` failed: {error}"));
            }
        }
        if !std::mem::replace(&mut review.trip_logged, true) {
            self.log.event(Event::Trip(trip.clone()));
            let _ = self.supervisor.news.send(News::Tripped(self.id().clone(), trip));
        }
    }

    /// Treats a new seat as a trip treated the others.
    pub(super) fn extend_trip(&self, cgroup: &Cgroup) -> std::io::Result<()> {
        self.review.lock().action.map_or(Ok(()), |action| punish(cgroup, action))
    }

    pub(super) fn store_tally(&self) {
        let (tally, mut review) = (Tally::of(&self.kernel().ledger), self.review.lock());
        let changed = tally != review.stored && self.last_status.get().is_none();
        if changed && store::write(&store::tally_path(&self.supervisor.state, self.id()), &tally).is_ok() {
            review.stored = tally;
        }
    }

    /// Resets the connections whose packets the kernel is dropping, so that nobody hangs on them.
    pub(super) fn sweep(&self) -> Result<()> {
        let cut = self.budgets().is_cut(sys::since_boot);
        let mut rules = MapRules::new(&*self.supervisor.maps, Table::NODE);
        self.reset_where(|_, mut flow| {
            // The table must not be swapped and cleared while a connection is judged under it.
            let access = self.access.lock();
            rules.table = access.entries.table;
            let outdated = flow.key.grant.table != rules.table;
            flow.stage == Stage::DOOMED
                || (flow.stage.is_outside() && (cut || (outdated && !flow.survives(&mut rules))))
        })
    }

    /// Resets the job's TCP connections that `doomed` picks.
    pub(super) fn reset_where(&self, mut doomed: impl FnMut(&Connection<Flow>, Flow) -> bool) -> Result<()> {
        self.each_netns(|diag| {
            let found = self.connections(diag, &mut doomed)?;
            Ok(found.iter().try_for_each(|connection| diag.destroy(connection))?)
        })
    }

    pub(super) fn connections(
        &self,
        diag: &Diag,
        mut wanted: impl FnMut(&Connection<Flow>, Flow) -> bool,
    ) -> Result<Vec<Connection<Flow>>> {
        let flows = std::os::fd::AsFd::as_fd(&self.supervisor.maps.flows);
        let ours = |found: &Connection<Flow>| {
            found.stored.is_some_and(|flow| flow.serial == self.serial && wanted(found, flow))
        };
        Ok(diag.connections(flows, ours)?)
    }

    pub(super) fn each_netns(&self, mut work: impl FnMut(&Diag) -> Result<()>) -> Result<()> {
        let mut namespaces: Vec<_> =
            self.seats.read().iter().filter_map(|seat| seat.netns.get().cloned()).collect();
        namespaces.sort_by_key(|netns| netns.inode);
        namespaces.dedup_by_key(|netns| netns.inode);
        namespaces.iter().try_for_each(|netns| work(&Diag::open(netns)?))
    }
}

fn punish(cgroup: &Cgroup, action: OnTrip) -> std::io::Result<()> {
    match action {
        OnTrip::Block => Ok(()),
        OnTrip::Freeze => cgroup.freeze(true),
        OnTrip::Kill => cgroup.kill(),
    }
}
