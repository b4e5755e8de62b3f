//! Prometheus metrics. Every label's values are a short list fixed here; no job chooses one.

use std::collections::HashMap;
use std::path::PathBuf;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;

use crate::job::{State, Status, Supervisor};
use crate::record::{Counters, Source, Trip};
use crate::state::Id;

const STATES: [(State, &str); 4] = [
    (State::Enforcing, "enforcing"),
    (State::Observing, "observing"),
    (State::Tripped, "tripped"),
    (State::Unguarded, "unguarded"),
];
const SOURCES: [(Source, &str); 4] = [
    (Source::Run, "run"),
    (Source::Attach, "attach"),
    (Source::Docker, "docker"),
    (Source::Kubernetes, "kubernetes"),
];
const BUDGETS: [&str; 7] = ["connects", "requests", "sent", "received", "denials", "duration", "log"];
/// In the order of [`values`].
const TOTALS: [(&str, &str); 6] = [
    ("connects", "Connections admitted"),
    ("requests", "HTTP requests admitted"),
    ("denials", "Attempts denied"),
    ("sent_bytes", "Bytes that jobs sent"),
    ("received_bytes", "Bytes that jobs received"),
    ("lost_events", "Attempts that could not be logged one by one"),
];

fn values(counters: Counters) -> [u64; 6] {
    [counters.connects, counters.requests, counters.denials, counters.sent, counters.received, counters.lost]
}

/// The counters, which cover the agent's own jobs since it started.
#[derive(Default)]
pub(super) struct Metrics {
    totals: [Counter; 6],
    trips: [Counter; 7],
    ended: Counter,
    /// How much of each job is in the totals. An id may be used again, but not a log.
    counted: Mutex<HashMap<(Id, Option<PathBuf>), Counted>>,
}

#[derive(Default)]
struct Counted {
    values: [u64; 6],
    ended: bool,
}

impl Metrics {
    /// What jobs did under an earlier agent is left out, since that one counted it.
    pub fn new(supervisor: &Supervisor) -> Self {
        let so_far = |Status { job, log, counters, .. }| {
            ((job, log), Counted { values: values(counters), ended: false })
        };
        let counted = supervisor.jobs().into_iter().map(|job| so_far(job.status())).collect();
        Self { counted: Mutex::new(counted), ..Self::default() }
    }

    pub fn tripped(&self, trip: &Trip) {
        if let Some(index) = BUDGETS.iter().position(|budget| *budget == trip.budget) {
            self.trips[index].inc();
        }
    }

    pub fn ended(&self, status: &Status, supervisor: &Supervisor) {
        self.ended.inc();
        let mut counted = self.counted.lock();
        self.count(&mut counted, status).ended = true;
        // A job that the supervisor still lists must not be counted afresh.
        counted.retain(|(job, _), counted| !counted.ended || supervisor.job(job).is_some());
    }

    fn count<'a>(
        &self,
        all: &'a mut HashMap<(Id, Option<PathBuf>), Counted>,
        status: &Status,
    ) -> &'a mut Counted {
        let counted = all.entry((status.job.clone(), status.log.clone())).or_default();
        for ((total, before), now) in self.totals.iter().zip(&mut counted.values).zip(values(status.counters))
        {
            total.inc_by(now.saturating_sub(*before));
            *before = now.max(*before);
        }
        counted
    }

    /// The OpenMetrics text. `node` has every job of the installation.
    pub fn render(&self, supervisor: &Supervisor, node: &[Status], ready: bool) -> String {
        let mut counted = self.counted.lock();
        for job in supervisor.jobs() {
            self.count(&mut counted, &job.status());
        }
        drop(counted);

        let mut registry = Registry::with_prefix("evalguard");
        let jobs = Family::<[(&str, &str); 2], Gauge>::default();
        for ((state, state_name), (source, source_name)) in
            STATES.into_iter().flat_map(|s| SOURCES.map(|t| (s, t)))
        {
            let count = node.iter().filter(|status| (status.state, status.source) == (state, source)).count();
            jobs.get_or_create(&[("state", state_name), ("source", source_name)]).set(count as i64);
        }
        registry.register("jobs", "Jobs on the node", jobs);
        let jobs_that = |test: fn(&&Status) -> bool| node.iter().filter(test).count();
        for (name, help, value) in [
            (
                "jobs_tolerating",
                "Jobs that have a way around the guard",
                jobs_that(|job| !job.tolerated.is_empty()),
            ),
            (
                "jobs_unsupervised",
                "Guarded jobs whose supervisor is gone",
                jobs_that(|job| !job.supervised && job.state != State::Unguarded),
            ),
            ("ready", "Whether every condition of readiness is met", usize::from(ready)),
            ("heap_bytes", "Memory that the agent has allocated", crate::sys::heap::in_use()),
        ] {
            let gauge: Gauge = Gauge::default();
            gauge.set(value as i64);
            registry.register(name, help, gauge);
        }
        for ((name, help), total) in TOTALS.into_iter().zip(&self.totals) {
            registry.register(name, help, total.clone());
        }
        let trips = Family::<[(&str, &str); 1], Counter>::default();
        for (budget, count) in BUDGETS.into_iter().zip(&self.trips) {
            trips.get_or_create(&[("budget", budget)]).inc_by(count.get());
        }
        registry.register("trips", "Jobs tripped", trips);
        registry.register("jobs_ended", "Jobs ended", self.ended.clone());
        registry.register(
            "build",
            "The agent's version",
            Info::new([("version", env!("CARGO_PKG_VERSION"))]),
        );

        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("a String takes all text");
        text
    }
}
