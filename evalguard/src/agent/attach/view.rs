//! The file system as a job sees it. All that is found there may be the job's own work.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{Access, AtFlags, CWD, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};

const MAX_FILE: u64 = 1 << 20;

/// A root directory. No link or `..` leads out of it.
pub struct View(OwnedFd);

impl View {
    pub fn at(root: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self(rustix::fs::open(root.as_ref(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?))
    }

    pub fn of_thread(thread: u32) -> io::Result<Self> {
        Self::at(format!("/proc/{thread}/root"))
    }

    pub fn metadata(&self, path: impl AsRef<Path>) -> Option<Metadata> {
        self.open(path.as_ref(), OFlags::PATH)?.metadata().ok()
    }

    /// The start of a regular file.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        self.metadata(&path).filter(Metadata::is_file)?;
        let mut bytes = Vec::new();
        let file = self.open(path.as_ref(), OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY)?;
        file.take(MAX_FILE).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn names_in(&self, path: &str) -> Vec<String> {
        let directory = self.open(path.as_ref(), OFlags::DIRECTORY).and_then(|file| Dir::new(file).ok());
        let entries = directory.into_iter().flatten().map_while(Result::ok).take(1024);
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    }

    /// Whether this thread's user can write the file, or owns it and so could make it writable.
    pub fn can_write(&self, path: impl AsRef<Path>) -> bool {
        self.open(path.as_ref(), OFlags::PATH).is_some_and(|file| {
            let owned = file.metadata().is_ok_and(|found| found.uid() == rustix::process::geteuid().as_raw());
            let path = format!("/proc/self/fd/{}", file.as_raw_fd());
            let access = rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS);
            owned || !matches!(access, Err(Errno::ACCESS | Errno::PERM | Errno::ROFS))
        })
    }

    /// Whether this thread's user can connect to a socket there. Nothing is dialled.
    pub fn can_connect(&self, path: impl AsRef<Path>) -> bool {
        self.metadata(&path).is_some_and(|found| found.file_type().is_socket()) && self.can_write(path)
    }

    fn open(&self, path: &Path, flags: OFlags) -> Option<File> {
        let open = || {
            rustix::fs::openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT)
        };
        // The kernel gives up on a walk through `..` that meets a rename or a mount, anywhere.
        let settled =
            std::iter::repeat_with(open).take(64).find(|opened| !matches!(opened, Err(Errno::AGAIN)));
        Some(settled?.ok()?.into())
    }
}

/// Runs `work` on a thread with this user's rights, so that the kernel judges modes and ACLs itself.
pub fn as_user<T: Send>(uid: u32, gids: &BTreeSet<u32>, work: impl FnOnce() -> T + Send) -> Result<T> {
    let become_user = || {
        let gids: Vec<_> = gids.iter().copied().map(Gid::from_raw).collect();
        rustix::thread::set_thread_groups(&gids)?;
        rustix::thread::set_thread_res_gid(None, gids.first().copied(), None)?;
        // The real and saved ids stay root's, or the user could signal the agent through this thread.
        rustix::thread::set_thread_res_uid(None, Uid::from_raw(uid), None)
    };
    let outcome = std::thread::scope(|scope| scope.spawn(|| become_user().map(|()| work())).join());
    let outcome = outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    outcome.with_context(|| format!("cannot take on the rights of user {uid}"))
}
