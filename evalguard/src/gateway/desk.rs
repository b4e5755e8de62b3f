//! One job on one thread: its connections, what flows on them, and its idle links to servers.
//!
//! A desk exists only while it holds something, so an idle job has none.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use slab::Slab;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::call::Call;
use super::flow::Flow;
use super::pool::Pool;
use super::ticket::Job;
use super::workers::Arrival;
use super::{Terms, limits};

pub struct Desk {
    pub job: Arc<Job>,
    pub pool: Pool,
    pub calls: RefCell<Slab<Weak<Call>>>,
    pub flows: RefCell<Slab<Weak<Flow>>>,
    changes: RefCell<watch::Receiver<Arc<Terms>>>,
    terms: RefCell<Arc<Terms>>,
    closed: Cell<bool>,
}

impl Desk {
    pub fn open(job: Arc<Job>) -> Rc<Self> {
        let mut changes = job.client.terms();
        let terms = changes.borrow_and_update().clone();
        let desk = Rc::new(Self {
            job,
            pool: Pool::default(),
            calls: RefCell::default(),
            flows: RefCell::default(),
            changes: changes.clone().into(),
            terms: terms.into(),
            closed: false.into(),
        });
        spawn_local(desk.clone().keep(changes));
        desk
    }

    /// False once the job's connections are cut, even if this thread has not cut them yet.
    pub fn is_open(&self) -> bool {
        !self.closed.get() && self.changes.borrow().has_changed().is_ok()
    }

    pub fn accept(self: Rc<Self>, arrival: Arrival) {
        if self.is_open() {
            Call::start(self, arrival);
        }
    }

    /// The terms in force. Whoever first sees new ones cuts what they forbid.
    pub fn terms(&self) -> Arc<Terms> {
        if self.changes.borrow().has_changed().unwrap_or(false) {
            let terms = self.changes.borrow_mut().borrow_and_update().clone();
            self.terms.replace(terms.clone());
            self.pool.clear();
            living(&self.flows).for_each(|flow| flow.review(&terms));
        }
        self.terms.borrow().clone()
    }

    /// One timer for the whole desk, so that no request sets one.
    async fn keep(self: Rc<Self>, mut changes: watch::Receiver<Arc<Terms>>) {
        let mut sweeps = interval_at(Instant::now() + limits::SWEEP, limits::SWEEP);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = self.job.closing.cancelled() => break,
                changed = changes.changed() => match changed {
                    Ok(()) => drop(self.terms()),
                    Err(_) => break,
                },
                _ = sweeps.tick() => {
                    living(&self.calls).for_each(|call| call.sweep());
                    if !self.pool.sweep() && self.calls.borrow().is_empty() {
                        break;
                    }
                }
            }
        }
        self.closed.set(true);
        living(&self.flows).for_each(|flow| flow.cut());
        living(&self.calls).for_each(|call| call.hang_up());
        self.pool.clear();
    }
}

/// A copy, since entries remove themselves when they are dropped.
fn living<T>(entries: &RefCell<Slab<Weak<T>>>) -> impl Iterator<Item = Rc<T>> {
    entries.borrow().iter().filter_map(|(_, entry)| entry.upgrade()).collect::<Vec<_>>().into_iter()
}
