//! A few system calls, made in a process of their own.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::process::{Signal, WaitId, WaitIdOptions};

use super::cgroup::Cgroup;
use super::spawn::CLONE_INTO_CGROUP;

/// Runs `work` in a child that shares this process's descriptors, born in `cgroup` if one is given.
/// The outer error is the child's own: it did not start, or did not end.
///
/// # Safety
/// The child has a copy of this thread alone, so `work` must not allocate, lock or panic.
pub unsafe fn run(
    cgroup: Option<&Cgroup>,
    work: impl FnOnce() -> Result<(), Errno>,
) -> io::Result<Result<(), Errno>> {
    let mut child = -1_i32;
    // SAFETY: the structure holds only integers. With no exit signal, nobody else's `wait` takes the child.
    let mut request: libc::clone_args = unsafe { std::mem::zeroed() };
    request.flags = (libc::CLONE_FILES | libc::CLONE_PIDFD) as u64;
    request.pidfd = (&raw mut child).expose_provenance() as u64;
    if let Some(cgroup) = cgroup {
        request.flags |= CLONE_INTO_CGROUP;
        request.cgroup = cgroup.as_fd().as_raw_fd() as u64;
    }
    // SAFETY: without CLONE_VM this is a fork. The parent owns the pidfd that the kernel wrote.
    let child = unsafe {
        match libc::syscall(libc::SYS_clone3, &raw const request, size_of_val(&request)) {
            0 => libc::_exit(work().map_or_else(Errno::raw_os_error, |()| 0)),
            ..0 => return Err(io::Error::last_os_error()),
            _ => OwnedFd::from_raw_fd(child),
        }
    };
    // In a frozen cgroup it would never run.
    let patience = Timespec::try_from(Duration::from_secs(10)).map_err(io::Error::other)?;
    let poll = || rustix::event::poll(&mut [PollFd::new(&child, PollFlags::IN)], Some(&patience));
    if rustix::io::retry_on_intr(poll)? == 0 {
        rustix::process::pidfd_send_signal(&child, Signal::KILL)?;
    }
    let options = WaitIdOptions::EXITED | WaitIdOptions::from_bits_retain(libc::__WALL as u32);
    let status =
        rustix::io::retry_on_intr(|| rustix::process::waitid(WaitId::PidFd(child.as_fd()), options))?;
    match status.and_then(|status| status.exit_status()) {
        Some(0) => Ok(Ok(())),
        Some(code) => Ok(Err(Errno::from_raw_os_error(code))),
        None => Err(io::ErrorKind::TimedOut.into()),
    }
}
