//! What must hold before the agent is ready.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;

/// The conditions that are not met, each with its cause.
#[derive(Clone, Default)]
pub(super) struct Readiness(Arc<Mutex<BTreeMap<&'static str, String>>>);

/// One thing that readiness waits for.
#[derive(Clone)]
pub struct Condition {
    name: &'static str,
    all: Readiness,
}

impl Readiness {
    pub fn add(&self, name: &'static str) -> Condition {
        let condition = Condition { name, all: self.clone() };
        condition.unmet("starting");
        condition
    }

    pub fn unmet(&self) -> BTreeMap<&'static str, String> {
        self.0.lock().clone()
    }
}

impl Condition {
    pub fn met(&self) {
        self.all.0.lock().remove(self.name);
    }

    pub fn unmet(&self, cause: impl Display) {
        self.all.0.lock().insert(self.name, format!("{cause:#}"));
    }
}
