//! Files that steer the agent are trusted only if no ordinary user can write them.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::StatVfsMountFlags;

/// The kernel's own limit on the symbolic links in one path.
const MAX_LINKS: u32 = 40;

/// Refuses a file or directory that anyone but root could change, or swap for another through a
/// directory or a symbolic link on the way to it.
pub fn check(path: &Path) -> Result<()> {
    let path = std::path::absolute(path)?;
    let end = walk(PathBuf::new(), &path, &mut 0)?;
    check_one(&end, &fs::metadata(&end)?, false)
}

/// Reads a file that [`check`] accepts.
pub fn read(path: &Path) -> Result<String> {
    check(path)?;
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Follows `path` from `reached` as the kernel would, checking each step.
fn walk(mut reached: PathBuf, path: &Path, links: &mut u32) -> Result<PathBuf> {
    for part in path.components() {
        let next = reached.join(part);
        let found = fs::symlink_metadata(&next).with_context(|| format!("cannot read {}", next.display()))?;
        check_one(&next, &found, true)?;
        reached = if found.is_symlink() {
            *links += 1;
            ensure!(*links <= MAX_LINKS, "{} is in a loop of symbolic links", next.display());
            walk(reached, &fs::read_link(&next)?, links)?
        } else {
            next
        };
    }
    Ok(reached)
}

fn check_one(path: &Path, found: &Metadata, on_the_way: bool) -> Result<()> {
    let shown = path.display();
    ensure!(
        found.uid() == 0,
        "{shown} is not trusted, because user {} owns it: run `chown -h root {shown}`",
        found.uid()
    );
    // In a sticky directory, such as /tmp, nobody can replace an entry that root owns.
    let sticky = on_the_way && found.is_dir() && found.mode() & 0o1000 != 0;
    // The kubelet makes a ConfigMap's directory with mode 777, and mounts it read-only.
    let read_only = || {
        found.is_dir()
            && rustix::fs::statvfs(path).is_ok_and(|mount| mount.f_flag.contains(StatVfsMountFlags::RDONLY))
    };
    ensure!(
        found.is_symlink() || found.mode() & 0o022 == 0 || sticky || read_only(),
        "{shown} is not trusted, because users other than root can write it: run `chmod go-w {shown}`"
    );
    Ok(())
}
