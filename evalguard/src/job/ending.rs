//! How a job ends, and how it is left for another supervisor.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evalguard_common::budget::Limit;
use evalguard_common::flow::{Flow, Stage};
use futures_util::future::join_all;

use super::{Job, JobSpec, News, State, Status, blocking, budget, store};
use crate::kernel::{self, Programs};
use crate::record::{End, Ending};
use crate::sys::{self, diag::Connection};

/// How long bytes that a job wrote before it ended get to leave.
const LINGER: Duration = Duration::from_secs(2);

impl Job {
    /// Closes the log and frees everything. Only `Ending::Detached` lifts enforcement: after any
    /// other, a cgroup that still exists is left with no network.
    pub async fn end(self: &Arc<Self>, ending: Ending, status: Option<u8>) -> Result<Status> {
        // A task of its own, since a caller that goes away must not leave the job half ended.
        let this = self.clone();
        tokio::spawn(async move { this.finish(ending, status).await }).await?
    }

    async fn finish(self: Arc<Self>, ending: Ending, exit: Option<u8>) -> Result<Status> {
        let _turn = self.turn.lock().await;
        if let Some(status) = self.last_status.get() {
            return Ok((**status).clone());
        }
        let this = self.clone();
        let state = blocking(move || this.halt(ending)).await?;
        self.close_services().await;
        let this = self.clone();
        blocking(move || this.close(ending, exit, state)).await
    }

    /// Stops the job's processes or lets them go. Gives the state in which it was last seen.
    fn halt(&self, ending: Ending) -> Result<State> {
        let state = self.status().state;
        // On a full disk the job ends all the same.
        if self.store(|stored| stored.ending = Some(ending)).is_err() {
            self.stored.lock().ending = Some(ending);
        }
        let (seats, froze) = (self.seats.read().clone(), self.review.lock().froze());
        for seat in seats.iter().filter(|seat| seat.cgroup.exists()) {
            if seat.own {
                seat.cgroup.destroy()?;
            } else if ending == Ending::Detached {
                Programs::detach(&self.supervisor.maps, &seat.cgroup)?;
                if froze {
                    seat.cgroup.freeze(false)?;
                }
            }
        }
        if ending != Ending::Detached && self.kernel().ledger.used(Limit::Connects).get() != 0 {
            // Without it, connections only close less cleanly.
            let _ = self.linger();
        }
        Ok(state)
    }

    /// A program may write, close and exit while its bytes are still queued in the kernel.
    fn linger(&self) -> Result<()> {
        let deadline = Instant::now() + LINGER;
        let stuck = |connection: &Connection<Flow>, flow: Flow| {
            flow.stage == Stage::DOOMED || connection.has_unsent()
        };
        self.each_netns(|diag| {
            loop {
                let found = self.connections(diag, stuck)?;
                let hopeful =
                    found.iter().any(|found| found.stored.is_some_and(|flow| flow.stage.is_outside()));
                if !hopeful || Instant::now() > deadline || self.budgets().is_cut(sys::since_boot) {
                    return Ok(found.iter().try_for_each(|connection| diag.destroy(connection))?);
                }
                std::thread::sleep(Duration::from_millis(5));
            }
        })
    }

    async fn close_services(&self) {
        let seats = self.seats.read().clone();
        join_all(seats.iter().map(|seat| seat.close())).await;
    }

    fn close(self: &Arc<Self>, ending: Ending, exit: Option<u8>, state: State) -> Result<Status> {
        let (kernel, maps, spec) = (self.kernel(), &self.supervisor.maps, self.spec());
        self.collect();
        let mut status = self.status();
        kernel.serial.set(0);
        self.seats.write().clear();
        self.reconcile();
        self.review();
        self.close_meters(&self.access.lock(), |_| true);
        status.counters = budget::counters(kernel);
        status.trip = budget::trip(&self.supervisor.state, self.budgets(), &spec);
        status.state = match (ending, &status.trip) {
            (Ending::Detached | Ending::Failed, _) => State::Unguarded,
            (_, Some(_)) => State::Tripped,
            (_, None) => state,
        };
        {
            let _no_review_is_under_way = self.review.lock();
            let _ = self.last_status.set(status.clone().into());
        }
        let closed = self.log.close(End { counters: status.counters, ending, status: exit });

        self.terms_sender.lock().take();
        kernel::release_folds(maps, kernel, self.serial);
        let erased = self.erase(&spec);
        let _ = self.supervisor.news.send(News::Ended(Box::new(status.clone())));
        self.supervisor.forget(self);
        closed.context("the log is not closed").and(erased).map(|()| status)
    }

    /// Removes the job from the maps, its run and the state directory.
    pub(super) fn erase(&self, spec: &JobSpec) -> Result<()> {
        let state = &self.supervisor.state;
        self.access.lock().entries.clear();
        let left = budget::leave_run(state, &self.supervisor.maps.runs, spec);
        let _ = std::fs::remove_file(store::tally_path(state, self.id()));
        std::fs::remove_file(store::job_path(state, self.id()))?;
        left
    }

    /// Stops serving the job, and leaves it restricted.
    pub(super) async fn suspend(self: &Arc<Self>) -> Result<()> {
        let Ok(_turn) = self.take_turn().await else { return Ok(()) };
        self.close_services().await;
        let this = self.clone();
        blocking(move || {
            this.collect();
            this.store_tally();
            let _ = this.last_status.set(Status { supervised: false, ..this.status() }.into());
            this.seats.write().clear();
            this.log.suspend()
        })
        .await
    }
}
