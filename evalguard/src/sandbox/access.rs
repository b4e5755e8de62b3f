//! The job's Landlock rules. A read-only mount still lets a process write to a FIFO, connect to a
//! socket, or reopen an inherited descriptor for writing. These rules do not.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use landlock::{
    ABI, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::fs::{FileType, OFlags};

use super::view::View;

pub struct Rules {
    ruleset: RulesetCreated,
    sockets: bool,
}

impl Rules {
    /// With `broker`, Unix sockets are left to the broker, as they are before Linux 7.1.
    pub fn new(view: &View, stdio: &[OwnedFd; 3], broker: bool) -> Result<Self> {
        let strict = || Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let sockets = !broker && strict().handle_access(AccessFs::ResolveUnix).is_ok();
        let required = strict().handle_access(AccessFs::from_write(ABI::V2)).ok().context(
            "this kernel's Landlock is missing or off, and `run` cannot confine a job without it: \
             use Linux 6.1 or later, with `landlock` in the `lsm=` boot parameter",
        )?;
        let writing = AccessFs::from_write(ABI::V3);
        let mut ruleset = required.set_compatibility(CompatLevel::BestEffort).handle_access(writing)?;
        if sockets {
            // Sockets that the job's own processes made stay within its reach.
            ruleset = ruleset.handle_access(AccessFs::ResolveUnix)?.scope(Scope::AbstractUnixSocket)?;
        }
        let mut rules = Self { ruleset: ruleset.create()?, sockets };

        for place in &view.writable {
            rules.allow(place, writing)?;
        }
        // So that `> /dev/stdout` works when the output is a file.
        for fd in stdio {
            let file = FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_file();
            if file && rustix::fs::fcntl_getfl(fd)?.intersects(OFlags::WRONLY | OFlags::RDWR) {
                // Landlock takes no rule for a file with no path, such as a memfd, and needs none.
                let _ = rules.allow(fd, writing);
            }
        }
        for socket in view.sockets.iter().filter(|_| sockets) {
            rules.allow(&socket.handle, AccessFs::ResolveUnix.into())?;
        }
        Ok(rules)
    }

    pub fn confines_sockets(&self) -> bool {
        self.sockets
    }

    /// Binds this thread and all that it starts.
    pub fn enforce(self) -> Result<()> {
        let status = self.ruleset.restrict_self().context("cannot enforce the Landlock rules")?;
        ensure!(
            status.ruleset != RulesetStatus::NotEnforced,
            "the kernel did not enforce the Landlock rules"
        );
        Ok(())
    }

    fn allow(&mut self, place: impl AsFd, rights: BitFlags<AccessFs>) -> Result<()> {
        (&mut self.ruleset).add_rule(PathBeneath::new(place, rights))?;
        Ok(())
    }
}
