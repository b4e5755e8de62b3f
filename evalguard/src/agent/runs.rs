//! Who owns an id. Jobs with one run id share a breaker, so two users never share one.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;

use anyhow::{Context, Result};

use super::Refusal;
use super::ended::Ended;
use crate::state::{Id, StateDir};

/// Gives the run id to its first user, and refuses it to all others. Root is user 0, under sudo too.
pub fn claim(state: &StateDir, run: &Id, uid: u32) -> Result<()> {
    let directory = state.path().join("run-owners");
    DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
    // A symbolic link is made whole, with its text, or not at all.
    let (path, claimant) = (directory.join(run.as_str()), uid.to_string());
    match std::os::unix::fs::symlink(&claimant, &path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => return made.with_context(|| format!("cannot make {}", path.display())),
    }
    if fs::read_link(&path)?.as_os_str() != claimant.as_str() {
        return Err(Refusal::forbidden(format!(
            "the run id {run} is another user's: choose a different one"
        )));
    }
    Ok(())
}

/// Refuses a member the id of another user's ended job, whose verdict that user may still ask for.
pub fn claim_job(state: &StateDir, job: &Id, uid: u32) -> Result<()> {
    if uid != 0 && Ended::new(state).get(job).is_some_and(|earlier| earlier.owner != uid) {
        return Err(Refusal::conflict(format!("the job id {job} is taken: choose a different one")));
    }
    Ok(())
}
