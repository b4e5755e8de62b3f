//! One machine of the lab: a network namespace and a mount namespace.

#![allow(unsafe_code, reason = "entering namespaces between fork and exec")]

use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt as _;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::thread;

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};

use crate::{CommandExt, Outcome};

/// The `PATH` of commands in the lab: the system's programs, which any user can run.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// It has its own `/run`, and its own writable layer over `/etc`.
#[derive(Clone)]
pub struct Namespace(Arc<Handles>);

struct Handles {
    network: File,
    mounts: File,
    cgroup_procs: File,
    directory: PathBuf,
}

impl Namespace {
    /// Commands will start in the lab's `directory` and `cgroup`.
    pub(crate) fn new(directory: &Path, cgroup: &Path) -> Self {
        let make = || -> io::Result<_> {
            // SAFETY: the table of descriptors stays shared.
            unsafe { unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS | UnshareFlags::NEWNET) }?;
            mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?;
            mount("tmpfs", "/run", "tmpfs", MountFlags::empty(), c"mode=755")?;
            fs::create_dir_all("/run/.etc/upper")?;
            fs::create_dir("/run/.etc/work")?;
            let layers = c"lowerdir=/etc,upperdir=/run/.etc/upper,workdir=/run/.etc/work";
            mount("overlay", "/etc", "overlay", MountFlags::empty(), layers)?;
            // With duplicate address detection, IPv6 would not work for the first second.
            fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0")?;
            Ok(Handles {
                network: File::open("/proc/thread-self/ns/net")?,
                mounts: File::open("/proc/thread-self/ns/mnt")?,
                cgroup_procs: File::options().write(true).open(cgroup.join("cgroup.procs"))?,
                directory: directory.to_owned(),
            })
        };
        Self(Arc::new(on_a_thread(make).expect("namespaces can be made")))
    }

    /// Runs `work` on a thread in these namespaces. Sockets that it makes stay there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_a_thread(|| {
            self.move_this_thread();
            work()
        })
    }

    pub(crate) fn move_this_thread(&self) {
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::FS) }.expect("a thread can have its own root");
        self.0.join().expect("the namespaces can be entered");
    }

    /// A command that will run here as root, in the lab's cgroup and working directory, with no
    /// input and with only `PATH`, `LANG`, `HOME` and `EVALGUARD_STATE_DIR` set.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let directory = &self.0.directory;
        let mut command = Command::new(program);
        command.env_clear().env("PATH", PATH).env("LANG", "C.UTF-8").env("HOME", directory.join("home"));
        command.env("EVALGUARD_STATE_DIR", directory.join("state"));
        command.current_dir(directory.join("work")).stdin(Stdio::null());
        let handles = self.0.clone();
        let enter = move || {
            // Entering a mount namespace resets the working directory.
            let mut buffer = [0; libc::PATH_MAX as usize];
            // SAFETY: the length is the buffer's.
            if unsafe { libc::getcwd(buffer.as_mut_ptr().cast(), buffer.len()) }.is_null() {
                return Err(io::Error::last_os_error());
            }
            rustix::io::write(&handles.cgroup_procs, b"0")?;
            handles.join()?;
            Ok(rustix::process::chdir(CStr::from_bytes_until_nul(&buffer).unwrap_or_default())?)
        };
        // SAFETY: the closure makes system calls only, and neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
        command
    }

    /// Like [`Self::command`], as another user.
    pub fn command_as(&self, uid: u32, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command("setpriv");
        command.args([format!("--reuid={uid}"), format!("--regid={uid}")]).arg("--clear-groups").arg(program);
        command
    }

    /// Runs a shell script here, unguarded.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        self.command("sh").args(["-c", script]).outcome()
    }

    /// Runs lines of `ip` commands, such as `address add 10.0.9.1/24 dev eth0`.
    #[track_caller]
    pub fn ip(&self, lines: &str) {
        self.command("ip").args(["-batch", "-"]).outcome_with_input(lines).success();
    }

    /// Replaces a file as this namespace sees it. Only `/etc` and `/run` are its own.
    #[track_caller]
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]> + Send) {
        assert!(path.starts_with("/etc/") || path.starts_with("/run/"), "{path} is outside the lab");
        let written = self.enter(|| {
            fs::create_dir_all(Path::new(path).parent().unwrap_or(Path::new("/")))?;
            // A link may lead out of the lab.
            let _ = fs::remove_file(path);
            fs::write(path, contents)
        });
        written.unwrap_or_else(|error| panic!("cannot write {path}: {error}"));
    }

    /// Sets a value under `/proc/sys/net`, such as `ipv4/tcp_fastopen`.
    #[track_caller]
    pub fn sysctl(&self, key: &str, value: &str) {
        let written = self.enter(|| fs::write(format!("/proc/sys/net/{key}"), value));
        written.unwrap_or_else(|error| panic!("cannot set {key}: {error}"));
    }

    /// Mounts an empty file system that anyone may write over a directory, in this namespace only.
    #[track_caller]
    pub fn cover(&self, directory: &str) {
        let target = CString::new(directory).expect("a path");
        let mounted = self.enter(|| mount("tmpfs", &target, "tmpfs", MountFlags::empty(), c"mode=1777"));
        mounted.unwrap_or_else(|error| panic!("cannot cover {directory}: {error}"));
    }

    /// A path that names the network namespace, for `ip` and `nsenter`.
    pub fn network_path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.network.as_raw_fd())
    }
}

impl Handles {
    fn join(&self) -> io::Result<()> {
        move_into_link_name_space(self.network.as_fd(), None)?;
        Ok(move_into_link_name_space(self.mounts.as_fd(), None)?)
    }
}

fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
