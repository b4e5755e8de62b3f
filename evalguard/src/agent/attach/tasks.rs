//! What `/proc` says about the threads of a cgroup.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::sys::cgroup::Cgroup;

/// All that decides what a thread may do. Most jobs have one or two of these, however many threads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Standing {
    /// Real, effective, saved and file-system ids, between which a thread can switch at will.
    pub uids: BTreeSet<u32>,
    pub gids: BTreeSet<u32>,
    pub no_new_privs: bool,
    pub permitted: u64,
    pub inheritable: u64,
    pub bounding: u64,
    pub namespaces: Namespaces,
    /// The device and inode of its root directory.
    root: (u64, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Namespaces {
    pub net: u64,
    pub mount: u64,
    pub pid: u64,
    pub user: u64,
}

/// The live threads of a cgroup and of all below it.
#[derive(Default)]
pub struct Census {
    /// Each standing, with the lowest id of a thread that has it.
    pub standings: BTreeMap<Standing, u32>,
    pub processes: BTreeSet<u32>,
}

impl Namespaces {
    /// Of a thread's id, or of `self`.
    pub fn of(task: impl std::fmt::Display) -> io::Result<Self> {
        let inode = |kind| fs::metadata(format!("/proc/{task}/ns/{kind}")).map(|found| found.ino());
        Ok(Self { net: inode("net")?, mount: inode("mnt")?, pid: inode("pid")?, user: inode("user")? })
    }
}

impl Census {
    /// Counts the threads as they run. A process that forks and exits in a loop could dodge that, so if
    /// any came or went, they are counted again while frozen.
    pub fn exact(cgroup: &Cgroup) -> Result<Self> {
        let before = threads(cgroup)?;
        let census = Self::of(&before)?;
        if threads(cgroup)? == before {
            return Ok(census);
        }
        let was_frozen = fs::read_to_string(cgroup.path().join("cgroup.freeze"))?.trim() == "1";
        cgroup.freeze(true)?;
        let census = cgroup.wait_for("frozen 1", Duration::from_secs(5)).and_then(|()| Self::rough(cgroup));
        cgroup.freeze(was_frozen)?;
        census
    }

    /// Counts the threads without disturbing them.
    pub fn rough(cgroup: &Cgroup) -> Result<Self> {
        Self::of(&threads(cgroup)?)
    }

    /// Differs between two censuses whose standings do.
    pub fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.standings.keys().for_each(|standing| standing.hash(&mut hasher));
        hasher.finish()
    }

    fn of(threads: &BTreeSet<u32>) -> Result<Self> {
        let mut census = Self::default();
        for &thread in threads {
            match read(thread) {
                Ok((process, standing)) => {
                    census.processes.insert(process);
                    census.standings.entry(standing).or_insert(thread);
                }
                Err(error) if is_gone(&error) => {}
                Err(error) => return Err(error).with_context(|| format!("cannot inspect process {thread}")),
            }
        }
        Ok(census)
    }
}

/// Whether an error from `/proc` means that the process has exited.
pub fn is_gone(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH)
}

/// The ids of a process's ancestors, nearest first.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| field(&status(*pid).ok()?, "PPid").ok()?.parse().ok().filter(|&pid| pid != 0);
    std::iter::successors(parent(&pid), parent)
}

fn threads(cgroup: &Cgroup) -> Result<BTreeSet<u32>> {
    let lists = cgroup.subtree().into_iter().flat_map(|path| fs::read_to_string(path.join("cgroup.threads")));
    let threads: BTreeSet<u32> =
        lists.flat_map(|list| list.lines().flat_map(str::parse).collect::<Vec<_>>()).collect();
    anyhow::ensure!(
        !threads.contains(&0),
        "the cgroup holds processes that the agent cannot see: run the agent in the node's PID namespace"
    );
    Ok(threads)
}

fn read(thread: u32) -> io::Result<(u32, Standing)> {
    let status = status(thread)?;
    let ids = |name| io::Result::Ok(field(&status, name)?.split_whitespace().flat_map(str::parse::<u32>));
    let mask = |name| u64::from_str_radix(field(&status, name)?, 16).map_err(io::Error::other);
    let root = fs::metadata(format!("/proc/{thread}/root"))?;
    let standing = Standing {
        uids: ids("Uid")?.collect(),
        gids: ids("Gid")?.chain(ids("Groups")?).collect(),
        no_new_privs: field(&status, "NoNewPrivs")? == "1",
        // The effective and ambient sets are always within this one.
        permitted: mask("CapPrm")?,
        inheritable: mask("CapInh")?,
        bounding: mask("CapBnd")?,
        namespaces: Namespaces::of(thread)?,
        root: (root.dev(), root.ino()),
    };
    Ok((ids("Tgid")?.next().unwrap_or(thread), standing))
}

/// The process's name is in it, and need not be UTF-8. The kernel escapes its line breaks.
fn status(thread: u32) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(format!("/proc/{thread}/status"))?).into_owned())
}

pub fn field<'a>(status: &'a str, name: &str) -> io::Result<&'a str> {
    let value = status.split('\n').find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.map(str::trim).ok_or_else(|| io::Error::other(format!("its status has no {name}")))
}
