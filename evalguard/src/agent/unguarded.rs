//! Containers and pods that should be guarded and are not.

use std::collections::BTreeMap;
use std::path::PathBuf;

use parking_lot::Mutex;

use crate::job::{State, Status};
use crate::record::Source;
use crate::state::Id;

#[derive(Clone, Debug)]
pub struct Unguarded {
    pub job: Id,
    pub source: Source,
    /// As a path in the file system, or empty if it is not known.
    pub cgroup: PathBuf,
    pub labels: BTreeMap<String, String>,
    /// Why it is not guarded. Status gives this as the label `cause`.
    pub cause: String,
}

#[derive(Default)]
pub struct UnguardedList(Mutex<BTreeMap<Id, Unguarded>>);

impl UnguardedList {
    pub fn insert(&self, entry: Unguarded) {
        self.0.lock().insert(entry.job.clone(), entry);
    }

    pub fn remove(&self, job: &Id) {
        self.0.lock().remove(job);
    }

    pub fn retain(&self, mut keep: impl FnMut(&Unguarded) -> bool) {
        self.0.lock().retain(|_, entry| keep(entry));
    }

    pub(super) fn get(&self, job: &Id) -> Option<Status> {
        self.0.lock().get(job).cloned().map(Status::from)
    }

    pub(super) fn statuses(&self) -> Vec<Status> {
        self.0.lock().values().cloned().map(Status::from).collect()
    }
}

impl From<Unguarded> for Status {
    fn from(Unguarded { job, source, cgroup, mut labels, cause }: Unguarded) -> Self {
        labels.insert("cause".into(), cause);
        Self {
            job,
            state: State::Unguarded,
            cgroup,
            counters: Default::default(),
            run: None,
            source,
            owner: 0,
            budget: Default::default(),
            elapsed_ms: 0,
            trip: None,
            log: None,
            labels,
            tolerated: Vec::new(),
            supervised: false,
        }
    }
}
