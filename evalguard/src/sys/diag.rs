//! Listing and destroying a network namespace's TCP sockets, through sock_diag(7).

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

use super::netns::Netns;

const BY_FAMILY: u16 = 20;
const DESTROY: u16 = 21;
const REQUEST_STORAGES: u16 = 2;
const STORAGE_MAP_FD: u16 = 1;
const ANSWER_STORAGES: u16 = 20;
const ANSWER_CGROUP: u16 = 21;
const STORAGE: u16 = 1;
const STORAGE_VALUE: u16 = 3;
const NESTED: u16 = 1 << 15;
/// Every state but TIME-WAIT, CLOSE and LISTEN, and the kernel's own two above these.
const CONNECTED: u32 = 0b1011_0011_1110;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

/// `struct inet_diag_sockid`: ports, addresses, interface and cookie.
type SocketId = [u32; 12];

/// `struct inet_diag_req_v2`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Request {
    family: u8,
    protocol: u8,
    extensions_and_padding: [u8; 2],
    states: u32,
    id: SocketId,
}

/// `struct inet_diag_msg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Answer {
    family: u8,
    state_and_timers: [u8; 3],
    id: SocketId,
    expires_and_unread: [u32; 2],
    unacknowledged: u32,
    user_and_inode: [u32; 2],
}

pub struct Connection<V> {
    answer: Answer,
    /// The cgroup that it was made in.
    pub cgroup: u64,
    /// Its value in the socket storage that was asked for.
    pub stored: Option<V>,
}

impl<V> Connection<V> {
    /// Whether written bytes have yet to reach the peer. A FIN counts as one.
    pub fn has_unsent(&self) -> bool {
        self.answer.unacknowledged > 1
    }
}

pub struct Diag(OwnedFd);

impl Diag {
    pub fn open(netns: &Netns) -> io::Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        netns.enter(|| {
            Ok(Self(rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?))
        })
    }

    /// The open TCP connections that `wanted` picks, each with its value in the map `storage`.
    pub fn connections<V: Pod>(
        &self,
        storage: BorrowedFd<'_>,
        mut wanted: impl FnMut(&Connection<V>) -> bool,
    ) -> io::Result<Vec<Connection<V>>> {
        let nest: [u16; 4] = [12, REQUEST_STORAGES | NESTED, 8, STORAGE_MAP_FD];
        let ask_storage = [bytes_of(&nest), &storage.as_raw_fd().to_ne_bytes()].concat();
        let mut found = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let request = request(family as u8, SocketId::zeroed());
            let listed = self.ask(BY_FAMILY, libc::NLM_F_DUMP, &request, &ask_storage, |message| {
                found.extend(parse(message).filter(&mut wanted));
            });
            listed?;
        }
        Ok(found)
    }

    /// Resets a connection. Its owner's next call on it fails with ECONNABORTED.
    pub fn destroy<V>(&self, connection: &Connection<V>) -> io::Result<()> {
        let request = request(connection.answer.family, connection.answer.id);
        match self.ask(DESTROY, libc::NLM_F_ACK, &request, &[], |_| {}) {
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::STALE)) => Ok(()),
            outcome => outcome,
        }
    }

    fn ask(
        &self,
        kind: u16,
        flags: i32,
        request: &Request,
        more: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let length = (size_of::<Header>() + size_of::<Request>() + more.len()) as u32;
        let header = Header { length, kind, flags: (flags | libc::NLM_F_REQUEST) as u16, ..Header::zeroed() };
        rustix::net::send(
            &self.0,
            &[bytes_of(&header), bytes_of(request), more].concat(),
            SendFlags::empty(),
        )?;
        let mut buffer = vec![0; 32 << 10];
        loop {
            let (size, _) = rustix::io::retry_on_intr(|| {
                rustix::net::recv(&self.0, &mut buffer[..], RecvFlags::empty())
            })?;
            let mut rest = &buffer[..size];
            while let Some(header) = rest.get(..size_of::<Header>()).map(pod_read_unaligned::<Header>) {
                let body = rest.get(size_of::<Header>()..header.length as usize).ok_or(Errno::BADMSG)?;
                if matches!(header.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    return match body.first_chunk().copied().map_or(0, i32::from_ne_bytes) {
                        0 => Ok(()),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                each(body);
                rest = rest.get(header.length.next_multiple_of(4) as usize..).unwrap_or_default();
            }
        }
    }
}

fn request(family: u8, id: SocketId) -> Request {
    Request {
        family,
        protocol: libc::IPPROTO_TCP as u8,
        extensions_and_padding: [0; 2],
        states: CONNECTED,
        id,
    }
}

pub fn parse<V: Pod>(message: &[u8]) -> Option<Connection<V>> {
    let (answer, rest) = message.split_at_checked(size_of::<Answer>())?;
    let value = [ANSWER_STORAGES, STORAGE, STORAGE_VALUE].into_iter().try_fold(rest, attribute);
    Some(Connection {
        answer: pod_read_unaligned(answer),
        cgroup: bytemuck::try_pod_read_unaligned(attribute(rest, ANSWER_CGROUP)?).ok()?,
        stored: value.and_then(|value| bytemuck::try_pod_read_unaligned(value).ok()),
    })
}

/// The contents of the first netlink attribute of a kind.
fn attribute(mut list: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let [length, kind]: [u16; 2] = pod_read_unaligned(list.get(..4)?);
        let contents = list.get(4..length.into())?;
        if kind & !NESTED == wanted {
            return Some(contents);
        }
        list = list.get(usize::from(length).next_multiple_of(4)..)?;
    }
}
