//! Judging what a container mounts from the node.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::agent::Agent;
use crate::agent::escape::{self, Escape};
use crate::policy::{CredentialSource, Policy};

/// A path of the node that a container sees.
pub struct Bind<'a> {
    pub source: &'a Path,
    pub writable: bool,
}

/// A path that a container must not reach, itself or through a directory above it.
struct Kept {
    path: PathBuf,
    escape: &'static str,
    what: &'static str,
    /// Reading it is harmless.
    readable: bool,
}

/// Where the node finds the programs that it starts as root, and their settings.
const SYSTEM: [&str; 13] = [
    "/boot",
    "/etc/cron.d",
    "/etc/crontab",
    "/etc/docker",
    "/etc/systemd",
    "/root/.ssh",
    "/sys",
    "/usr/bin",
    "/usr/lib",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/usr/sbin",
    "/var/spool/cron",
];

/// The ways of escape in these mounts. `runtime` are directories of the runtime's own, which hold
/// other containers' settings and secrets.
pub fn escapes(binds: &[Bind<'_>], agent: &Agent, policy: &Policy, runtime: &[PathBuf]) -> Vec<Escape> {
    if binds.is_empty() {
        return Vec::new();
    }
    let (kept, sockets) = (kept(agent, policy, runtime), listening_sockets());
    let listed = |socket: &Path| policy.network.unix.iter().any(|path| resolve(path) == socket);
    let mut escapes = Vec::new();
    for bind in binds {
        let source = resolve(bind.source);
        escapes.extend(escape::mounted(&source));
        let reached =
            kept.iter().filter(|kept| (bind.writable || !kept.readable) && overlap(&source, &kept.path));
        escapes.extend(reached.map(|kept| {
            let cause =
                format!("its mount of {} reaches {} at {}", source.display(), kept.what, kept.path.display());
            Escape::new(kept.escape, cause, if kept.readable { "mount it read-only" } else { "mount less" })
        }));
        let is_socket = fs::metadata(&source).is_ok_and(|found| found.file_type().is_socket());
        let inside = sockets.iter().filter(|socket| socket.starts_with(&source));
        let socket = inside.chain(is_socket.then_some(&source)).find(|socket| !listed(socket));
        escapes.extend(socket.filter(|socket| !escape::is_runtime_socket(socket)).map(|socket| {
            let cause = format!("it can reach the socket {}, whose server is not guarded", socket.display());
            Escape::new("unix-socket", cause, "mount less, or list the socket under `[network] unix`")
        }));
    }
    escapes
}

fn kept(agent: &Agent, policy: &Policy, runtime: &[PathBuf]) -> Vec<Kept> {
    let mut kept = Vec::new();
    let mut keep = |path: &Path, escape, what, readable| {
        kept.push(Kept { path: resolve(path), escape, what, readable });
    };
    keep(agent.state().path(), "node-files", "evalguard's keys and logs", false);
    keep(&agent.config().policy_dir, "node-files", "evalguard's policies", false);
    // Any policy of the directory may be applied to the job later, or guards another job's key.
    let others: Vec<_> = agent.policy_names().iter().flat_map(|name| agent.policy(name, None)).collect();
    for file in others.iter().flat_map(|loaded| &loaded.files) {
        keep(file, "node-files", "a policy", false);
    }
    for credential in others.iter().map(|loaded| &loaded.policy).chain([policy]).flat_map(|p| &p.credentials)
    {
        if let CredentialSource::File(file) = &credential.source {
            keep(file, "node-files", "a real credential", false);
        }
    }
    for file in agent.config().path().into_iter().chain(std::env::current_exe().ok().as_deref()) {
        keep(file, "node-files", "evalguard itself", true);
    }
    for directory in runtime {
        keep(directory, "node-files", "the runtime's own files", false);
    }
    for tree in crate::sys::cgroup::mount().into_iter().chain([Path::new("/sys/fs/cgroup")]) {
        keep(tree, "cgroup", "the cgroup tree", false);
    }
    keep(Path::new("/proc"), "node-files", "the node's processes", false);
    for path in SYSTEM {
        keep(Path::new(path), "node-files", "what the node runs as root", true);
    }
    kept
}

/// Whether one is the other, or lies inside it. Files are compared, not names, because a volume
/// can be a bind mount of any directory.
fn overlap(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    let holds = |outer: &Path, inner: &Path| {
        identity(outer).is_some_and(|outer| inner.ancestors().any(|above| identity(above) == Some(outer)))
    };
    holds(one, other) || holds(other, one)
}

/// The named sockets of the node's network namespace. A container's own are in another.
fn listening_sockets() -> BTreeSet<PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let names: BTreeSet<_> = crate::sys::unix::bound_paths(&table).collect();
    names.into_iter().flat_map(fs::canonicalize).collect()
}

fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}
