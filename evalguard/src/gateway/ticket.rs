//! A job as all threads share it, and each connection's place in its limits and its log.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use evalguard_common::Reason;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Client, Origin, Shared, limits};
use crate::record::Attempt;

pub struct Job {
    pub shared: Arc<Shared>,
    pub client: Arc<dyn Client>,
    pub closing: CancellationToken,
    /// Counts the tickets.
    pub connections: TaskTracker,
    /// Requests in progress.
    pub requests: AtomicUsize,
}

impl Job {
    pub fn new(shared: Arc<Shared>, client: Arc<dyn Client>) -> Self {
        let (closing, connections, requests) = Default::default();
        Self { shared, client, closing, connections, requests }
    }
}

/// However its connection ends, a ticket leaves at least one record.
pub struct Ticket {
    pub job: Arc<Job>,
    pub origin: Origin,
    recorded: Cell<bool>,
    _counted: TaskTrackerToken,
}

impl Ticket {
    /// `None`, and a denial, if the job has all the connections that it may have.
    pub fn issue(job: &Arc<Job>, mut origin: Origin) -> Option<Self> {
        origin.destination.set_ip(origin.destination.ip().to_canonical());
        origin.command = crate::secrets::redact(&origin.command).into_owned();
        let ticket =
            Self { job: job.clone(), origin, recorded: false.into(), _counted: job.connections.token() };
        if job.connections.len() <= limits::CONNECTIONS {
            return Some(ticket);
        }
        let detail = format!("the job has {} connections open through the gateway", limits::CONNECTIONS);
        ticket.record(Attempt { reason: Some(Reason::Budget), detail: Some(detail), ..ticket.attempt() });
        None
    }

    /// What is known of the connection before it has said anything.
    pub fn attempt(&self) -> Attempt {
        let Origin { destination, pid, command } = &self.origin;
        Attempt {
            address: Some(destination.ip()),
            port: Some(destination.port()),
            protocol: Some("tcp".into()),
            pid: Some(*pid).filter(|&pid| pid != 0),
            command: (!command.is_empty()).then(|| command.clone()),
            ..Attempt::default()
        }
    }

    pub fn record(&self, attempt: Attempt) {
        self.recorded.set(true);
        self.job.client.record(attempt, 1);
    }

    /// Records a connection on which nothing was judged, if this is one.
    pub fn record_unused(&self, attempt: impl FnOnce() -> Attempt) {
        if !self.recorded.get() {
            self.record(Attempt { detail: Some("closed with no request".into()), ..attempt() });
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.record_unused(|| self.attempt());
    }
}
