//! Copying between the caller's descriptors and the job's.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Copies until either side closes, and then closes both.
pub fn start(from: OwnedFd, to: OwnedFd) -> io::Result<JoinHandle<()>> {
    start_with(from, to, |_| (), |_| ())
}

/// Calls `ready` before each read, and `seen` before each write.
pub fn start_with(
    from: OwnedFd,
    to: OwnedFd,
    ready: fn(BorrowedFd<'_>),
    seen: impl Fn(&[u8]) + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        loop {
            ready(from.as_fd());
            let read = patiently(&from, PollFlags::IN, || rustix::io::read(&from, &mut buffer[..]));
            let Some(count @ 1..) = read else { return };
            let mut rest = &buffer[..count];
            seen(rest);
            while !rest.is_empty() {
                let Some(count) = patiently(&to, PollFlags::OUT, || rustix::io::write(&to, rest)) else {
                    return;
                };
                rest = &rest[count..];
            }
        }
    })
}

/// The caller's descriptors may be non-blocking, and that is not ours to change.
fn patiently(
    fd: &OwnedFd,
    wanted: PollFlags,
    mut call: impl FnMut() -> Result<usize, Errno>,
) -> Option<usize> {
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) => drop(poll(&mut [PollFd::new(fd, wanted)], None)),
            outcome => return outcome.ok(),
        }
    }
}
