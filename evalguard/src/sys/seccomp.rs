//! System-call filters, and the listener to which they send calls for a verdict.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

/// Filters this thread and all that it starts. Once the listener is closed, the calls that the
/// filter sends to it fail with ENOSYS.
pub fn install(program: &[libc::sock_filter]) -> io::Result<Listener> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    // Once a call is received, only a fatal signal interrupts it, so it is never carried out twice.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel only reads the program, and returns a new descriptor.
    unsafe {
        match libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(Listener(OwnedFd::from_raw_fd(fd as i32))),
        }
    }
}

pub struct Listener(OwnedFd);

/// A system call that waits for its answer.
#[derive(Clone, Copy)]
pub struct Call {
    id: u64,
    pub thread: u32,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
}

pub enum Answer {
    Return(i32),
    Fail(Errno),
    /// The kernel carries the call out, with whatever its descriptors and pointers hold by then.
    Proceed,
}

impl Listener {
    /// Waits for a call. `None` once no process is left under the filter.
    pub fn next(&self) -> Option<Call> {
        use rustix::event::{PollFd, PollFlags, poll};
        loop {
            let mut ready = [PollFd::new(&self.0, PollFlags::IN)];
            if poll(&mut ready, None).is_ok() && ready[0].revents().contains(PollFlags::HUP) {
                return None;
            }
            // SAFETY: the structure holds only integers, and the kernel wants it zeroed.
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: the request takes this structure. It fails if the caller was interrupted.
            if unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) }.is_ok() {
                let (number, arguments) = (call.data.nr.into(), call.data.args);
                return Some(Call { id: call.id, thread: call.pid, number, arguments });
            }
        }
    }

    pub fn answer(&self, call: &Call, answer: Answer) {
        let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: 0 };
        match answer {
            Answer::Return(value) => response.val = value.into(),
            Answer::Fail(error) => response.error = -error.raw_os_error(),
            Answer::Proceed => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
        }
        // SAFETY: the request takes this structure. It fails only if the caller has died.
        let _ = unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Gives the caller a copy of `fd`, in `place` or else the lowest free one, and returns its number.
    pub fn give(
        &self,
        call: &Call,
        fd: BorrowedFd<'_>,
        place: Option<i32>,
        cloexec: bool,
    ) -> Result<i32, Errno> {
        let mut request = libc::seccomp_notif_addfd {
            id: call.id,
            flags: if place.is_some() { libc::SECCOMP_ADDFD_FLAG_SETFD as u32 } else { 0 },
            srcfd: fd.as_raw_fd() as u32,
            newfd: place.unwrap_or(0) as u32,
            newfd_flags: if cloexec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: the request takes this structure.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
    }

    /// # Safety
    /// `T` must be the structure that `request` reads and writes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i32, Errno> {
        // SAFETY: the caller's promise.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) } {
            -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
            value => Ok(value),
        }
    }
}
