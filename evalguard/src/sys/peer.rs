//! Who is at the other end of a Unix socket.

use std::fs;
use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{SocketAddrAny, SocketAddrUnix};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use super::sockets::get_option;

/// The supplementary groups that the peer had when it connected.
pub fn groups(socket: BorrowedFd<'_>) -> io::Result<Vec<u32>> {
    let mut groups = vec![0; 64];
    loop {
        let (outcome, length) = get_option(socket, libc::SOL_SOCKET, libc::SO_PEERGROUPS, &mut groups);
        groups.resize(length, 0);
        match outcome {
            Err(error) if error.raw_os_error() == Some(libc::ERANGE) => {}
            outcome => return outcome.map(|()| groups),
        }
    }
}

/// A handle on the very process that connected, never on a later one with its id.
pub fn process(socket: BorrowedFd<'_>, pid: u32) -> io::Result<OwnedFd> {
    let mut pidfd = [0];
    match get_option(socket, libc::SOL_SOCKET, libc::SO_PEERPIDFD, &mut pidfd).0 {
        // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
        Ok(()) => Ok(unsafe { OwnedFd::from_raw_fd(pidfd[0].cast_signed()) }),
        Err(error) if error.raw_os_error() == Some(libc::ENOPROTOOPT) => holder(socket, pid),
        Err(error) => Err(error),
    }
}

/// Whether the process of a pidfd still runs. If so, its id has meant that process all along.
pub fn is_alive(pidfd: &OwnedFd) -> bool {
    rustix::event::poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
}

/// Before Linux 6.5 there is only the id, which may have passed to another process since the
/// connection was made. So the process must prove to hold the other end: one of its sockets is
/// given a random name, and that name shows up as our peer's.
fn holder(socket: BorrowedFd<'_>, pid: u32) -> io::Result<OwnedFd> {
    let process = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::NotFound)?;
    let pidfd = rustix::process::pidfd_open(process, PidfdFlags::empty())?;
    let ours = rustix::net::getsockname(socket)?;
    let unnamed = |address: &SocketAddrAny| address.addr_len() as usize <= size_of::<libc::sa_family_t>();
    let is_other_end = |number| {
        let theirs = rustix::process::pidfd_getfd(&pidfd, number, PidfdGetfdFlags::empty()).ok()?;
        rustix::net::getpeername(&theirs).ok()?.filter(|peer| *peer == ours)?;
        let random = SocketAddrUnix::new_abstract_name(hex::encode(super::random::<16>()).as_bytes()).ok()?;
        // This fails if the socket has a name already, and then that one serves.
        let _ = rustix::net::bind(&theirs, &random);
        let name = rustix::net::getsockname(&theirs).ok().filter(|name| !unnamed(name))?;
        rustix::net::getpeername(socket).ok()?.filter(|peer| *peer == name)
    };
    let entries = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let mut numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    numbers.find_map(is_other_end).ok_or(io::ErrorKind::NotFound)?;
    Ok(pidfd)
}

/// The id of a group, from the system's group database.
pub fn group_named(name: &str) -> Option<u32> {
    let key = std::ffi::CString::new(name).ok()?;
    let mut entry = std::mem::MaybeUninit::<libc::group>::uninit();
    // The buffer also takes the names of all the members.
    let mut buffer = vec![0; 1 << 20];
    let mut found = std::ptr::null_mut();
    // SAFETY: every pointer is valid for the call, and `found` is null or points at the filled `entry`.
    let gid = unsafe {
        libc::getgrnam_r(key.as_ptr(), entry.as_mut_ptr(), buffer.as_mut_ptr(), buffer.len(), &mut found);
        found.as_ref().map(|group| group.gr_gid)
    };
    gid.or_else(|| super::nss::getent("group", name)?.split(':').nth(2)?.parse().ok())
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    #[test]
    fn on_old_kernels_only_the_holder_of_the_other_end_is_the_peer() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let connect = || (UnixStream::connect(&path).unwrap(), listener.accept().unwrap().0);
        let ((_client, held), (gone, abandoned)) = (connect(), connect());
        drop(gone);

        assert!(is_alive(&holder(held.as_fd(), std::process::id()).unwrap()));
        // This process is a client of the same listener, but not of that connection.
        assert!(holder(abandoned.as_fd(), std::process::id()).is_err());
    }
}
