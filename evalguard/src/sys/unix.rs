//! What it takes to make Unix sockets on another process's behalf.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::Errno;

const SIOCUNIXFILE: libc::Ioctl = 0x89e0;

/// A handle on the file that a socket is bound to. Needs CAP_NET_ADMIN.
pub fn bound_file(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    // SAFETY: the request takes no argument, and returns a new descriptor.
    unsafe {
        match libc::ioctl(socket.as_raw_fd(), SIOCUNIXFILE) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    }
}

/// The absolute paths in a `/proc/PID/net/unix`. The kernel does not escape their spaces.
pub fn bound_paths(table: &[u8]) -> impl Iterator<Item = &Path> {
    let lines = table.split(|&byte| byte == b'\n');
    lines.filter_map(|line| {
        Some(Path::new(OsStr::from_bytes(&line[memchr::memmem::find(line, b" /")? + 1..])))
    })
}

/// Fills `bytes` from `address` in a thread of another process.
pub fn read_memory(thread: u32, address: u64, bytes: &mut [u8]) -> io::Result<()> {
    let ours = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let theirs = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
    // SAFETY: the kernel writes within `bytes`, and checks the other process's address.
    let count = unsafe { libc::process_vm_readv(thread as i32, &raw const ours, 1, &raw const theirs, 1, 0) };
    whole(count, bytes.len())
}

/// Copies `bytes` to `address` in a thread of another process.
pub fn write_memory(thread: u32, address: u64, bytes: &[u8]) -> io::Result<()> {
    let ours = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let theirs = libc::iovec { iov_base: address as *mut _, iov_len: bytes.len() };
    // SAFETY: the kernel only reads `bytes`. The thread is a job's, so its memory is not ours.
    let count =
        unsafe { libc::process_vm_writev(thread as i32, &raw const ours, 1, &raw const theirs, 1, 0) };
    whole(count, bytes.len())
}

fn whole(count: isize, length: usize) -> io::Result<()> {
    if count == length as isize { Ok(()) } else { Err(Errno::FAULT.into()) }
}
