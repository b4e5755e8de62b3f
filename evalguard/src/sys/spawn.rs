//! Starting processes in ways that `std::process` cannot.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;

use rustix::thread::UnshareFlags;

/// The libc crate's constant overflows its type.
pub(super) const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Runs this program again, born in `cgroup` as PID 1 of new PID, mount and IPC namespaces, with no
/// environment and no descriptors but `stdio`, which must lie above 2. Returns its pidfd.
pub fn init(
    arguments: [&CStr; 2],
    cgroup: BorrowedFd<'_>,
    stdio: [BorrowedFd<'_>; 3],
) -> io::Result<OwnedFd> {
    let argv = [arguments[0].as_ptr(), arguments[1].as_ptr(), ptr::null()];
    let envp = [ptr::null()];
    let mut pidfd: libc::c_int = -1;
    let flags = libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_PIDFD;
    // SAFETY: the structure holds only integers, and zero is the default of each.
    let mut request: libc::clone_args = unsafe { std::mem::zeroed() };
    request.flags = flags as u64 | CLONE_INTO_CGROUP;
    request.pidfd = &raw mut pidfd as u64;
    request.exit_signal = libc::SIGCHLD as u64;
    request.cgroup = cgroup.as_raw_fd() as u64;
    // SAFETY: without CLONE_VM this is a fork. The child makes only async-signal-safe calls, on
    // memory prepared above, and never returns. The parent owns the pidfd that the kernel wrote.
    unsafe {
        match libc::syscall(libc::SYS_clone3, &raw const request, size_of_val(&request)) {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                let placed = (0..).zip(stdio).all(|(place, fd)| libc::dup2(fd.as_raw_fd(), place) == place);
                if placed && libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) == 0 {
                    libc::execve(c"/proc/self/exe".as_ptr(), argv.as_ptr(), envp.as_ptr());
                }
                libc::_exit(125)
            }
            _ => Ok(OwnedFd::from_raw_fd(pidfd)),
        }
    }
}

/// Makes the command lead a process group, in the foreground of the terminal on descriptor `terminal`.
pub fn in_foreground(command: &mut Command, terminal: Option<i32>) {
    let enter = move || {
        // SAFETY: system calls on plain integers.
        let failed = unsafe {
            libc::setpgid(0, 0) != 0
                || terminal.is_some_and(|terminal| {
                    // A background group is stopped for taking the terminal, unless it ignores this.
                    libc::signal(libc::SIGTTOU, libc::SIG_IGN);
                    let taken = libc::tcsetpgrp(terminal, libc::getpid());
                    libc::signal(libc::SIGTTOU, libc::SIG_DFL);
                    taken != 0
                })
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    };
    // SAFETY: the closure makes only async-signal-safe calls.
    unsafe { command.pre_exec(enter) };
}

/// Moves this thread into a new cgroup namespace, rooted where it stands.
pub fn new_cgroup_namespace() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }?)
}

/// Moves this thread into a new, empty network namespace.
pub fn new_network_namespace() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?)
}

/// Whether this process ignores a signal, as it does SIGHUP under `nohup`.
pub fn ignores(signal: i32) -> bool {
    // SAFETY: with no new action, the call only fills in the old one, which is plain data.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Gives this thread a working directory and a umask that the others do not share.
pub fn own_working_directory() -> io::Result<()> {
    // SAFETY: only unsharing the descriptor table is unsound.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS) }?)
}

/// Stops this process's group as Ctrl-Z does, and returns once it is resumed. The kernel stops no
/// group that has no shell to resume it.
pub fn suspend() {
    // SAFETY: the handler that was in place is put back unchanged.
    unsafe {
        let (default, mut handler): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        libc::sigaction(libc::SIGTSTP, &raw const default, &raw mut handler);
        libc::kill(0, libc::SIGTSTP);
        libc::sigaction(libc::SIGTSTP, &raw const handler, ptr::null_mut());
    }
}
