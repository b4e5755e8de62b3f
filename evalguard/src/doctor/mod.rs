//! Whether this machine can guard jobs, and how to mend it if not.

mod machine;
mod trial;

use anyhow::Result;

pub use trial::probe;

use crate::state::StateDir;

/// One thing that was checked. An error gives the cause and the fix.
pub struct Check {
    pub subject: &'static str,
    pub outcome: Result<String>,
}

/// Checks the machine, then guards a job in a network namespace of its own and has it misbehave.
/// It leaves the calling thread in that namespace, so it is called before any other is started.
pub fn examine(state: &StateDir, mut report: impl FnMut(Check)) {
    let essentials = machine::essentials();
    let able = essentials.iter().all(|check| check.outcome.is_ok());
    essentials.into_iter().chain(machine::installation(state)).for_each(&mut report);
    if able {
        let failed = |error| vec![Check { subject: "trial job", outcome: Err(error) }];
        trial::run().unwrap_or_else(failed).into_iter().for_each(report);
    }
}
