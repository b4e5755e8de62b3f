//! Sockets that other processes hold or make, and socket options that rustix lacks.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use evalguard_common::maps::{PROBE_ANSWER, PROBE_OPTION};
use rustix::io::{DupFlags, Errno};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use rustix::process::{ForeignRawFd, Pid, PidfdFlags, PidfdGetfdFlags};

use super::cgroup::Cgroup;

pub(super) fn set_option(socket: BorrowedFd<'_>, name: i32, value: u32) -> io::Result<()> {
    // SAFETY: the value has the stated size.
    match unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, (&raw const value).cast(), 4)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Fills as much of `value` as the kernel has, and says how many words that is or, after ERANGE, would be.
pub(super) fn get_option(
    socket: BorrowedFd<'_>,
    level: i32,
    name: i32,
    value: &mut [u32],
) -> (io::Result<()>, usize) {
    let (mut size, buffer) = (size_of_val(value) as u32, value.as_mut_ptr().cast());
    // SAFETY: the buffer has the stated size.
    let failed = unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, buffer, &raw mut size) };
    (if failed == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }, size as usize / size_of::<u32>())
}

/// How many packets a socket has dropped, for lack of room or by its filter.
pub fn dropped(socket: impl AsFd) -> u32 {
    let mut counts = [0; 9];
    // On failure they stay zero.
    let _ = get_option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_MEMINFO, &mut counts);
    counts[libc::SK_MEMINFO_DROPS as usize]
}

/// A connection's round trip, if the kernel has timed one.
pub fn round_trip(socket: BorrowedFd<'_>) -> Option<Duration> {
    let mut info = [0; offset_of!(libc::tcp_info, tcpi_rtt) / 4 + 1];
    get_option(socket, libc::IPPROTO_TCP, libc::TCP_INFO, &mut info).0.ok()?;
    let [.., micros] = info;
    (micros > 0).then(|| Duration::from_micros(micros.into()))
}

/// Whether the program that knows [`PROBE_OPTION`] runs for this socket.
pub fn answers_probe(socket: BorrowedFd<'_>) -> bool {
    get_option(socket, libc::SOL_SOCKET, PROBE_OPTION, &mut [0])
        .0
        .is_err_and(|error| error.raw_os_error() == Some(PROBE_ANSWER))
}

/// Resets a TCP socket's connection, and keeps it from making another: it is bound to an interface
/// that does not exist, which only CAP_NET_RAW can undo.
pub fn strand(socket: BorrowedFd<'_>) -> io::Result<()> {
    rustix::net::connect_unspec(socket)?;
    set_option(socket, libc::SO_BINDTOIFINDEX, i32::MAX as u32)
}

/// A copy of a socket that a process holds.
pub struct Held {
    pub socket: OwnedFd,
    pub pid: u32,
    /// Descriptors are waiting in its queue, where nobody can see what they are.
    pub carries_descriptors: bool,
}

/// Calls `each` once for every socket that these processes hold.
pub fn each_held(pids: &[u32], mut each: impl FnMut(Held) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let mut seen = HashSet::new();
    for &pid in pids {
        // A process may have died since it was listed. Its threads may have tables of their own.
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        for thread in threads {
            for entry in fs::read_dir(thread.path().join("fd")).into_iter().flatten().flatten() {
                let Ok(file) = fs::metadata(entry.path()) else { continue };
                if !file.file_type().is_socket() || !seen.insert((file.dev(), file.ino())) {
                    continue;
                }
                let number = entry.file_name();
                let socket = copy(pid, number.to_string_lossy().parse()?)?;
                anyhow::ensure!(
                    rustix::fs::fstat(&socket)?.st_ino == file.ino(),
                    "a thread of process {pid} holds a socket in a descriptor table of its own"
                );
                let about = fs::read_to_string(thread.path().join("fdinfo").join(number))?;
                let mut queued = about.lines().filter_map(|line| line.strip_prefix("scm_fds:"));
                each(Held { socket, pid, carries_descriptors: queued.any(|count| count.trim() != "0") })?;
            }
        }
    }
    Ok(())
}

fn copy(pid: u32, number: ForeignRawFd) -> io::Result<OwnedFd> {
    let process =
        rustix::process::pidfd_open(Pid::from_raw(pid as i32).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
    Ok(rustix::process::pidfd_getfd(process, number, PidfdGetfdFlags::empty())?)
}

/// A TCP and a UDP socket that belong to a cgroup, made there by a child that lives for no longer.
pub fn made_in(cgroup: &Cgroup) -> io::Result<[OwnedFd; 2]> {
    let mut places = [cgroup.as_fd().try_clone_to_owned()?, cgroup.as_fd().try_clone_to_owned()?];
    let make = || {
        for (place, kind) in places.iter_mut().zip([SocketType::STREAM, SocketType::DGRAM]) {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = rustix::net::socket_with(AddressFamily::INET, kind, flags, None)?;
            rustix::io::dup3(socket, place, DupFlags::CLOEXEC)?;
        }
        Ok(())
    };
    // SAFETY: it makes only system calls.
    unsafe { super::child::run(Some(cgroup), make) }??;
    Ok(places)
}
