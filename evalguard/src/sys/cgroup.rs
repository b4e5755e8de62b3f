//! The cgroup2 hierarchy.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};

/// An open cgroup.
#[derive(Debug)]
pub struct Cgroup {
    name: PathBuf,
    path: PathBuf,
    directory: File,
    id: u64,
}

/// Where the cgroup2 hierarchy is mounted. `ip netns exec` hides it, so PID 1's view counts too.
pub fn mount() -> Result<&'static Path> {
    static MOUNT: OnceLock<Option<PathBuf>> = OnceLock::new();
    let find = |(process, prefix): (&str, &str)| {
        let tops = super::mounts::cgroup2(process).filter(|mount| mount.root == Path::new("/"));
        let mut paths =
            tops.filter_map(|mount| Some(Path::new(prefix).join(mount.point.strip_prefix("/").ok()?)));
        paths.find(|path| path.join("cgroup.procs").exists())
    };
    let views = [("self", "/"), ("1", "/proc/1/root")];
    MOUNT
        .get_or_init(|| views.into_iter().find_map(find))
        .as_deref()
        .context("no cgroup2 hierarchy is mounted: run `mount -t cgroup2 none /sys/fs/cgroup`")
}

/// The name of a process's cgroup: its path from the root of the hierarchy.
pub fn of_process(pid: u32) -> Result<PathBuf> {
    let table = fs::read_to_string(format!("/proc/{pid}/cgroup"));
    let table = table.with_context(|| format!("there is no process {pid}"))?;
    let name = table.lines().find_map(|line| line.strip_prefix("0::"));
    Ok(name.with_context(|| format!("process {pid} is in no cgroup2 hierarchy"))?.into())
}

/// Where the cgroup of this name is in the file system.
pub fn path_of(name: &Path) -> Result<PathBuf> {
    let plain = name.components().all(|part| matches!(part, Component::RootDir | Component::Normal(_)));
    ensure!(plain, "{name:?} is not a cgroup's name");
    Ok(mount()?.join(name.strip_prefix("/").unwrap_or(name)))
}

impl Cgroup {
    /// Opens a cgroup by its path from the root of the hierarchy.
    pub fn open(name: &Path) -> Result<Self> {
        let path = path_of(name)?;
        let directory = File::open(&path).with_context(|| format!("cannot open the cgroup {path:?}"))?;
        let id = directory.metadata()?.ino();
        Ok(Self { name: Path::new("/").join(name), path, directory, id })
    }

    /// Makes a cgroup that must not exist yet, under one that does.
    pub fn create(name: &Path) -> Result<Self> {
        let path = path_of(name)?;
        fs::create_dir(&path).with_context(|| format!("cannot make the cgroup {path:?}"))?;
        Self::open(name)
    }

    pub fn name(&self) -> &Path {
        &self.name
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The kernel's id, which no other cgroup gets until the next boot.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// False once the cgroup is removed, even if another takes its name.
    pub fn exists(&self) -> bool {
        rustix::fs::statat(&self.directory, "cgroup.procs", rustix::fs::AtFlags::empty()).is_ok()
    }

    /// The paths of this cgroup and all below it, parents first.
    pub fn subtree(&self) -> Vec<PathBuf> {
        let mut paths = vec![self.path.clone()];
        let mut next = 0;
        while let Some(path) = paths.get(next) {
            // A cgroup may be removed during the walk.
            let entries = fs::read_dir(path).into_iter().flatten().flatten();
            let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            paths.extend(children.map(|entry| entry.path()));
            next += 1;
        }
        paths
    }

    /// Every process in the subtree that this PID namespace can see.
    pub fn processes(&self) -> Vec<u32> {
        let lists = self.subtree().into_iter().flat_map(|path| fs::read_to_string(path.join("cgroup.procs")));
        let pids = lists.flat_map(|list| list.lines().flat_map(str::parse).collect::<Vec<u32>>());
        pids.filter(|&pid| pid != 0).collect()
    }

    /// Freezes or thaws the subtree. It takes effect shortly; see [`Self::wait_for`].
    pub fn freeze(&self, frozen: bool) -> io::Result<()> {
        self.write("cgroup.freeze", if frozen { "1" } else { "0" })
    }

    /// Sends SIGKILL to every process in the subtree.
    pub fn kill(&self) -> io::Result<()> {
        self.write("cgroup.kill", "1")
    }

    /// Whether `cgroup.events` has this line now.
    pub fn has(&self, line: &str) -> io::Result<bool> {
        Ok(fs::read_to_string(self.path.join("cgroup.events"))?.lines().any(|found| found == line))
    }

    /// Waits for a line of `cgroup.events`, such as `populated 0` or `frozen 1`.
    pub fn wait_for(&self, line: &str, patience: Duration) -> Result<()> {
        let deadline = Instant::now() + patience;
        loop {
            let mut events = File::open(self.path.join("cgroup.events"))?;
            if io::read_to_string(&mut events)?.lines().any(|found| found == line) {
                return Ok(());
            }
            let left = deadline.saturating_duration_since(Instant::now());
            ensure!(!left.is_zero(), "the cgroup {:?} did not reach `{line}` in {patience:?}", self.name);
            // The kernel holds back a notification that follows another within 10 ms.
            let nap = Timespec::try_from(left.min(Duration::from_millis(1)))?;
            let _ = rustix::event::poll(&mut [PollFd::new(&events, PollFlags::PRI)], Some(&nap));
        }
    }

    /// Kills every process in the subtree, and removes it.
    pub fn destroy(&self) -> Result<()> {
        self.kill()?;
        self.wait_for("populated 0", Duration::from_secs(30))?;
        for path in self.subtree().iter().rev() {
            fs::remove_dir(path).with_context(|| format!("cannot remove the cgroup {path:?}"))?;
        }
        Ok(())
    }

    fn write(&self, file: &str, text: &str) -> io::Result<()> {
        let flags = rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::CLOEXEC;
        let file = rustix::fs::openat(&self.directory, file, flags, rustix::fs::Mode::empty())?;
        rustix::io::write(file, text.as_bytes())?;
        Ok(())
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}
