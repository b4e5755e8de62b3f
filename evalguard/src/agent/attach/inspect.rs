//! Finding out what the processes of a running job could do.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::setuid;
use super::tasks::{Census, Namespaces, Standing, is_gone};
use super::view::{View, as_user};
use crate::agent::escape::{self, Escape, RUNTIME_SOCKETS, SYSTEM_MANAGER_SOCKETS, USER_NAMESPACES};
use crate::sys::cgroup::{self, Cgroup};
use crate::sys::mounts::{self, Entry as Mount};
use crate::sys::{unix, userns};

/// CHOWN, DAC_OVERRIDE, FOWNER, SETGID and SETUID: each gives root's access to files.
const ROOT_OF_FILES: u64 = 1 << 0 | 1 << 1 | 1 << 3 | 1 << 6 | 1 << 7;
const SYS_PTRACE: u64 = 1 << 19;

/// The node's name services, which look up any name for any local user.
const RESOLVER_SOCKETS: [&str; 2] = ["/run/systemd/resolve/io.systemd.Resolve", "/run/nscd/socket"];

#[derive(Default)]
pub struct Findings {
    pub escapes: Vec<Escape>,
    /// A name service of the node that the job can ask. Most systems let everyone, so it is noted
    /// in the job's status and log, and not refused.
    pub resolver_socket: Option<&'static str>,
    /// The job's own resolver configuration and hosts file, where they are not the agent's.
    pub resolv_conf: Option<OwnFile>,
    pub hosts: Option<OwnFile>,
}

pub enum OwnFile {
    Trusted(String),
    /// The job could have written it.
    Doubtful,
}

pub fn inspect(cgroup: &Cgroup, census: &Census) -> Result<Findings> {
    let agent = Namespaces::of("self")?;
    let mut findings = Findings::default();
    findings.escapes.extend(census.processes.iter().flat_map(|&process| of_process(cgroup, process)));
    for (standing, &thread) in &census.standings {
        let view = match View::of_thread(thread) {
            Err(error) if is_gone(&error) => View::at("/")?,
            view => view.with_context(|| format!("cannot see the files of process {thread}"))?,
        };
        Subject { cgroup, standing, thread, view, agent }.examine(&mut findings)?;
    }
    Ok(findings)
}

/// A seat has one network namespace, in which evalguard judges sockets and answers look-ups.
pub fn several_networks(census: &Census) -> Option<Escape> {
    let networks: BTreeSet<_> = census.standings.keys().map(|standing| standing.namespaces.net).collect();
    let cause = format!("its processes are spread over {} network namespaces", networks.len());
    (networks.len() > 1).then(|| Escape::fatal(cause, "give each a cgroup of its own, and attach to those"))
}

/// The threads of one standing.
struct Subject<'a> {
    cgroup: &'a Cgroup,
    standing: &'a Standing,
    thread: u32,
    view: View,
    agent: Namespaces,
}

impl Subject<'_> {
    fn examine(&self, findings: &mut Findings) -> Result<()> {
        let Standing { uids, permitted, inheritable, bounding, no_new_privs, namespaces, .. } = self.standing;
        let native = namespaces.user == self.agent.user;
        let root = uids.contains(&0) || (native && permitted & ROOT_OF_FILES != 0);
        // At exec, root gets the whole bounding set back, and anyone may get the inheritable one.
        let held = permitted | if *no_new_privs { 0 } else { inheritable | if root { *bounding } else { 0 } };
        // Anyone can have every capability in a user namespace. They matter if it owns the network.
        if native || namespaces.net != self.agent.net {
            findings.escapes.extend(self.capabilities(held));
        } else if userns::reach_the_node() {
            findings.escapes.push(Escape::new(
                USER_NAMESPACES,
                "it is in a user namespace, from which this kernel lets it put a network link on the node",
                "start it outside one",
            ));
        }
        for uid in if root { BTreeSet::from([0]) } else { uids.clone() } {
            findings.escapes.extend(self.within_reach(uid)?);
            as_user(uid, &self.standing.gids, || {
                let resolver = RESOLVER_SOCKETS.into_iter().find(|path| self.view.can_connect(path));
                findings.resolver_socket = findings.resolver_socket.or(resolver);
                self.own_file("/etc/resolv.conf", &mut findings.resolv_conf);
                self.own_file("/etc/hosts", &mut findings.hosts);
            })?;
        }
        if let Some(program) =
            (!root && !no_new_privs).then(|| setuid::way_up(&self.view, self.standing)).flatten()
            && !(self.capabilities(*bounding).is_empty() && self.within_reach(0)?.is_empty())
        {
            findings.escapes.push(Escape::new(
                "setuid",
                format!("it can become root through {program}"),
                "start it with `setpriv --no-new-privs` or `NoNewPrivileges=yes`",
            ));
        }
        Ok(())
    }

    fn shares_pids(&self) -> bool {
        self.standing.namespaces.pid == self.agent.pid
    }

    fn capabilities(&self, mask: u64) -> Vec<Escape> {
        let mut escapes = escape::capability_mask(mask);
        if mask & SYS_PTRACE != 0 && self.shares_pids() {
            let cause = "it holds or can regain SYS_PTRACE, so it can take over the node's other processes";
            escapes.push(Escape::new("SYS_PTRACE", cause, "start it without SYS_PTRACE"));
        }
        escapes
    }

    /// The sockets and cgroups that the job could use as this user.
    fn within_reach(&self, uid: u32) -> Result<Vec<Escape>> {
        let mounts = mounts::table(self.thread).unwrap_or_default();
        let runtimes = self.runtime_sockets(uid, &mounts);
        let mut managers = vec![format!("/run/user/{uid}/systemd/private"), format!("/run/user/{uid}/bus")];
        if uid == 0 && self.shares_pids() {
            managers.extend(SYSTEM_MANAGER_SOCKETS.map(String::from));
        }
        // With the node's processes in sight, their mounts are too, under /proc/PID/root.
        let sees_ancestors = self.shares_pids() || self.mounts_an_ancestor(&mounts);
        let hierarchy = View::at(cgroup::mount()?)?;
        as_user(uid, &self.standing.gids, || {
            let runtime = runtimes.iter().find(|path| self.view.can_connect(path));
            let manager = managers.iter().find(|path| self.view.can_connect(path));
            let mut ancestors = self.cgroup.name().ancestors().skip(1).map(|name| name.join("cgroup.procs"));
            let way_out = ancestors.find(|procs| sees_ancestors && hierarchy.can_write(procs)).map(|procs| {
                Escape::new(
                    "cgroup",
                    format!(
                        "it can write {} in the cgroup hierarchy, and so leave its cgroup",
                        procs.display()
                    ),
                    "run it as a user other than root, in a cgroup whose ancestors are root's",
                )
            });
            let manager = manager.map(|path| escape::service_manager(path.as_ref()));
            [runtime.map(|path| escape::runtime_socket(path)), manager, way_out]
                .into_iter()
                .flatten()
                .collect()
        })
    }

    /// Where a runtime's socket may be: the usual places, what is mounted, and what listens.
    fn runtime_sockets(&self, uid: u32, mounts: &[Mount]) -> BTreeSet<PathBuf> {
        let mut paths: BTreeSet<PathBuf> = BTreeSet::new();
        for known in RUNTIME_SOCKETS {
            paths.insert(known.into());
            if let Some(tail) = known.strip_prefix("/run/") {
                paths.extend([format!("/var/run/{tail}").into(), format!("/run/user/{uid}/{tail}").into()]);
            }
        }
        for Mount { root: source, point, .. } in mounts {
            // A mount's source is a path within its own file system, which may be the node's /run.
            let inside = |known: &'static str| [known, known.trim_start_matches("/run")].map(Path::new);
            let tails =
                RUNTIME_SOCKETS.into_iter().flat_map(inside).flat_map(|known| known.strip_prefix(source));
            let below = source != Path::new("/")
                || !["/sys", "/proc", "/dev"].iter().any(|top| point.starts_with(top));
            paths.extend(tails.filter(|_| below).map(|tail| point.iter().chain(tail).collect()));
            paths.extend(escape::is_runtime_socket(source).then(|| point.clone()));
        }
        let listening = fs::read(format!("/proc/{}/net/unix", self.thread)).unwrap_or_default();
        paths.extend(
            unix::bound_paths(&listening).filter(|path| escape::is_runtime_socket(path)).map(PathBuf::from),
        );
        paths
    }

    fn mounts_an_ancestor(&self, mounts: &[Mount]) -> bool {
        let name = self.cgroup.name();
        let mut hierarchies = mounts.iter().filter(|mount| mount.kind == "cgroup2" && mount.writable);
        hierarchies.any(|mount| name != mount.root && name.starts_with(&mount.root))
    }

    /// Reads a file that steers look-ups, with the job's rights. One doubt about it is enough.
    fn own_file(&self, path: &str, found: &mut Option<OwnFile>) {
        let Some(theirs) = self.view.metadata(path) else { return };
        if fs::metadata(path).is_ok_and(|ours| (ours.dev(), ours.ino()) == (theirs.dev(), theirs.ino())) {
            return;
        }
        // In a user namespace of its own, a job can mount any file anywhere.
        let native = self.standing.namespaces.user == self.agent.user;
        let writable = Path::new(path).ancestors().any(|part| self.view.can_write(part));
        match self.view.read(path).filter(|_| native && theirs.uid() == 0 && !writable) {
            Some(text) => _ = found.get_or_insert(OwnFile::Trusted(text)),
            None => *found = Some(OwnFile::Doubtful),
        }
    }
}

/// The escapes in what a process is, and in the descriptors that it holds.
fn of_process(cgroup: &Cgroup, process: u32) -> Vec<Escape> {
    let mut escapes = Vec::from_iter(program(process).and_then(|name| escape::runtime(&name)));
    for entry in fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten() {
        let Ok(target) = fs::read_link(entry.path()) else { continue };
        let holds = |what| format!("process {process} holds {what}");
        if target.ends_with("net/tun")
            || target.ends_with("vhost-net")
            || target.to_string_lossy().starts_with("/dev/tap")
        {
            let cause = holds(
                "a virtual network device, as a virtual machine does, whose packets the hooks do not see",
            );
            escapes.push(Escape::fatal(
                cause,
                "run the job directly on the node, or run evalguard inside the guest",
            ));
        } else if target.ends_with("cgroup.procs") && !is_within(cgroup, &entry.path()) {
            let cause = holds("another cgroup's cgroup.procs open, and can leave its own through it");
            escapes.push(Escape::new("cgroup", cause, "close it first"));
        }
    }
    escapes
}

fn is_within(cgroup: &Cgroup, procs: &Path) -> bool {
    let inode = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    cgroup.subtree().iter().any(|path| inode(&path.join("cgroup.procs")) == inode(procs))
}

/// The file name in a process's first argument. gVisor's own name shows only there.
pub fn program(process: u32) -> Option<String> {
    let mut start = Vec::new();
    File::open(format!("/proc/{process}/cmdline")).ok()?.take(1024).read_to_end(&mut start).ok()?;
    let first = String::from_utf8_lossy(start.split(|&byte| byte == 0 || byte == b' ').next()?);
    first.rsplit('/').next().filter(|name| !name.is_empty()).map(|name| name.chars().take(64).collect())
}
