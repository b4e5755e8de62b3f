//! Confines Unix sockets on kernels whose Landlock cannot, which is all before Linux 7.1.
//!
//! The job never holds a Unix socket that could connect. `socket()` gives it a stand-in, one end of a
//! pair, on which the kernel refuses `connect()` with EISCONN. On `bind()` or `connect()` the broker
//! makes the real socket, listening or connected, and puts it in the stand-in's place. So a call that
//! evades the broker, or changes its arguments under it, gains nothing, and TCP need not come here.
//!
//! The broker has the job's user and view of the files, and a network namespace of its own, which
//! gives the job its own abstract names.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use crate::sys::seccomp::{Answer, Call, Listener};
use crate::sys::{spawn, unix};

/// Where stand-ins go while there is room: high, yet within reach of `select()`. The filter sends
/// every `connect()` on these here, so that a path as long as an IP address works too.
pub const PLACES: Range<i32> = 960..1024;
/// Calls in progress, each on a thread because a `connect()` may wait.
const MOST_CALLS: usize = 256;

pub struct Broker {
    listener: Arc<Listener>,
    listed: Vec<PathBuf>,
    /// The socket files that the job made, by device and inode. Each is held open, so that its
    /// number cannot pass to another process's socket.
    own: Mutex<HashMap<(u64, u64), File>>,
    calls: AtomicUsize,
}

/// A Unix socket of the job's.
struct Held {
    socket: OwnedFd,
    kind: SocketType,
}

impl Broker {
    pub fn new(listener: Arc<Listener>, listed: Vec<PathBuf>) -> Arc<Self> {
        Arc::new(Self { listener, listed, own: Mutex::default(), calls: AtomicUsize::new(0) })
    }

    pub fn serve(self: &Arc<Self>, call: Call) {
        let broker = Arc::clone(self);
        let work = move || {
            let failure = |error| Answer::Fail(Errno::from_io_error(&error).unwrap_or(Errno::ACCESS));
            broker.listener.answer(&call, broker.carry_out(&call).unwrap_or_else(failure));
            broker.calls.fetch_sub(1, Ordering::Relaxed);
        };
        let room = self.calls.fetch_add(1, Ordering::Relaxed) < MOST_CALLS;
        if !room || std::thread::Builder::new().spawn(work).is_err() {
            self.calls.fetch_sub(1, Ordering::Relaxed);
            self.listener.answer(&call, Answer::Fail(Errno::AGAIN));
        }
    }

    fn carry_out(&self, call: &Call) -> io::Result<Answer> {
        match call.number {
            libc::SYS_socket => self.stand_in(call),
            libc::SYS_socketpair => self.pair(call),
            _ => match held(call) {
                Some(held) => self.replace(call, &held),
                None => Ok(Answer::Proceed),
            },
        }
    }

    fn stand_in(&self, call: &Call) -> io::Result<Answer> {
        // glibc asks one about interfaces, and a stand-in would know only the broker's. Refused, it asks
        // a UDP socket.
        if call.arguments[1] as i32 & 0xf == libc::SOCK_DGRAM {
            return Err(Errno::AFNOSUPPORT.into());
        }
        let ([socket, _], cloexec) = connected_pair(call)?;
        // Two threads of a process must not be given one place.
        static PLACING: Mutex<()> = Mutex::new(());
        let _turn = PLACING.lock();
        let free = |place: &i32| {
            let found = fs::symlink_metadata(format!("/proc/{}/fd/{place}", call.thread));
            found.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        // In a process whose own descriptors have grown this far, a place may be taken at any moment.
        let place =
            PLACES.clone().find(free).filter(|_| (PLACES.start - 32..PLACES.start).all(|low| free(&low)));
        let give = |place| self.listener.give(call, socket.as_fd(), place, cloexec);
        Ok(Answer::Return(give(place).or_else(|_| give(None))?))
    }

    fn pair(&self, call: &Call) -> io::Result<Answer> {
        if call.arguments[0] as i32 != libc::AF_UNIX {
            return Err(Errno::OPNOTSUPP.into());
        }
        let (ends, cloexec) = connected_pair(call)?;
        let mut numbers = Vec::new();
        for end in &ends {
            numbers.extend(self.listener.give(call, end.as_fd(), None, cloexec)?.to_ne_bytes());
        }
        unix::write_memory(call.thread, call.arguments[3], &numbers)?;
        Ok(Answer::Return(0))
    }

    /// Carries out a `bind()` or a `connect()`.
    fn replace(&self, call: &Call, held: &Held) -> io::Result<Answer> {
        let mut address = [0; size_of::<libc::sockaddr_un>()];
        let address = address.get_mut(..call.arguments[2] as u32 as usize).ok_or(Errno::INVAL)?;
        unix::read_memory(call.thread, call.arguments[1], address)?;
        let name = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes()).ok_or(Errno::INVAL)?;
        if sockopt::socket_acceptconn(&held.socket)? {
            return Err(Errno::INVAL.into());
        }

        let socket = net::socket_with(AddressFamily::UNIX, held.kind, SocketFlags::CLOEXEC, None)?;
        inherit(&socket, &held.socket)?;
        let path = Path::new(OsStr::from_bytes(name.split(|&byte| byte == 0).next().unwrap_or_default()));
        match (call.number == libc::SYS_bind, name) {
            (true, []) => net::bind(&socket, &SocketAddrUnix::new_unnamed())?,
            (true, [0, name @ ..]) => net::bind(&socket, &SocketAddrUnix::new_abstract_name(name)?)?,
            (false, [0, name @ ..]) => net::connect(&socket, &SocketAddrUnix::new_abstract_name(name)?)?,
            (true, _) => self.bind(call, &socket, path)?,
            (false, _) => self.connect(call, &socket, path)?,
        }
        if call.number == libc::SYS_bind {
            // A socket that is only bound could still connect.
            net::listen(&socket, libc::SOMAXCONN)?;
        }
        let place = call.arguments[0] as i32;
        let flags = field(&format!("/proc/{}/fdinfo/{place}", call.thread), "flags:", 8);
        let cloexec = flags.is_none_or(|flags| flags & libc::O_CLOEXEC != 0);
        self.listener.give(call, socket.as_fd(), Some(place), cloexec)?;
        Ok(Answer::Return(0))
    }

    fn bind(&self, call: &Call, socket: &OwnedFd, path: &Path) -> io::Result<()> {
        stand_where(call)?;
        net::bind(socket, &SocketAddrUnix::new(path)?)?;
        // Not by its path, where the job may already have put another process's socket.
        let file = File::from(unix::bound_file(socket.as_fd())?);
        let found = file.metadata()?;
        let mut own = self.own.lock();
        own.retain(|_, file| file.metadata().is_ok_and(|found| found.nlink() > 0));
        own.insert((found.dev(), found.ino()), file);
        Ok(())
    }

    fn connect(&self, call: &Call, socket: &OwnedFd, path: &Path) -> io::Result<()> {
        stand_where(call)?;
        let file = File::from(locate(path)?);
        let found = file.metadata()?;
        // Connecting through the descriptor reaches the very file that was judged.
        let judged = PathBuf::from(format!("/proc/thread-self/fd/{}", file.as_raw_fd()));
        let place = fs::read_link(&judged)?;
        let own = self.own.lock().contains_key(&(found.dev(), found.ino()));
        if !own && !self.listed.iter().any(|listed| place.starts_with(listed)) {
            return Err(Errno::ACCESS.into());
        }
        Ok(net::connect(socket, &SocketAddrUnix::new(judged)?)?)
    }
}

/// The call's descriptor, if it is a Unix socket.
fn held(call: &Call) -> Option<Held> {
    let process = Pid::from_raw(field(&format!("/proc/{}/status", call.thread), "Tgid:", 10)?)?;
    let process = rustix::process::pidfd_open(process, PidfdFlags::empty()).ok()?;
    let socket =
        rustix::process::pidfd_getfd(process, call.arguments[0] as i32, PidfdGetfdFlags::empty()).ok()?;
    let kind = sockopt::socket_type(&socket).ok()?;
    (sockopt::socket_domain(&socket).ok()? == AddressFamily::UNIX).then_some(Held { socket, kind })
}

/// A pair of the type and flags that the call asks for, and whether they are to close on exec. A
/// datagram socket can send to any path however it is connected, so it becomes a sequenced one.
fn connected_pair(call: &Call) -> io::Result<([OwnedFd; 2], bool)> {
    let asked = call.arguments[1] as i32;
    let kind = if asked & 0xf == libc::SOCK_STREAM { SocketType::STREAM } else { SocketType::SEQPACKET };
    let mut flags = SocketFlags::CLOEXEC;
    flags.set(SocketFlags::NONBLOCK, asked & libc::SOCK_NONBLOCK != 0);
    let ends = net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
    Ok((ends.into(), asked & libc::SOCK_CLOEXEC != 0))
}

/// Carries over what the job set on its stand-in.
fn inherit(socket: &OwnedFd, stand_in: &OwnedFd) -> io::Result<()> {
    rustix::fs::fcntl_setfl(socket, rustix::fs::fcntl_getfl(stand_in)? & OFlags::NONBLOCK)?;
    sockopt::set_socket_passcred(socket, sockopt::socket_passcred(stand_in)?)?;
    for way in [sockopt::Timeout::Recv, sockopt::Timeout::Send] {
        sockopt::set_socket_timeout(socket, way, sockopt::socket_timeout(stand_in, way)?)?;
    }
    Ok(())
}

/// Gives this thread the caller's working directory and umask.
fn stand_where(call: &Call) -> io::Result<()> {
    spawn::own_working_directory()?;
    let umask = field(&format!("/proc/{}/status", call.thread), "Umask:", 8).ok_or(Errno::SRCH)?;
    rustix::process::umask(Mode::from_bits_truncate(umask as u32));
    Ok(rustix::process::chdir(format!("/proc/{}/cwd", call.thread))?)
}

/// `/proc/self/fd` would name the broker's descriptors, so such links are not followed.
fn locate(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(rustix::fs::CWD, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)?)
}

/// A number from a file of `name: value` lines in /proc.
fn field(file: &str, name: &str, radix: u32) -> Option<i32> {
    let text = fs::read(file).ok()?;
    let text = String::from_utf8_lossy(&text);
    i32::from_str_radix(text.lines().find_map(|line| line.strip_prefix(name))?.trim(), radix).ok()
}
