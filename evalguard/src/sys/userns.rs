//! What a user namespace gives its maker on this node.
//!
//! It comes with a network namespace, in which its maker may send raw packets past the hooks. That
//! leads nowhere, unless the kernel lets the maker put the far end of a veth pair in the node's
//! namespace, where a network manager may bring it up: systemd-networkd does so for `ve-*`.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::cgroup::Cgroup;
use super::child;

/// Whether the kernel lets a user namespace's maker put a link on the node. In doubt, it does.
pub fn reach_the_node() -> bool {
    static REFUSED: OnceLock<bool> = OnceLock::new();
    !REFUSED.get_or_init(|| {
        // SAFETY: it makes only system calls.
        matches!(unsafe { child::run(None, link_is_refused) }, Ok(Ok(())))
    })
}

/// Whether a setting of the node keeps ordinary users from making them.
pub fn are_turned_off() -> bool {
    let is_zero = |name| std::fs::read(format!("/proc/sys/{name}")).is_ok_and(|value| value == b"0\n");
    ["user/max_user_namespaces", "kernel/unprivileged_userns_clone"].into_iter().any(is_zero)
}

/// Whether a process of this cgroup is refused one that a process outside it gets.
pub fn are_refused_in(cgroup: &Cgroup) -> io::Result<bool> {
    // SAFETY: it makes one system call, which leaves the descriptor table alone.
    let make = |cgroup| unsafe { child::run(cgroup, || unshare_unsafe(UnshareFlags::NEWUSER)) };
    Ok(make(Some(cgroup))? == Err(Errno::PERM) && make(None)?.is_ok())
}

/// Tries it, with a namespace of its own in the node's place. Both go when the process does.
fn link_is_refused() -> Result<(), Errno> {
    // SAFETY: only unsharing the descriptor table is unsound.
    let unshare = |flags| unsafe { unshare_unsafe(flags) };
    unshare(UnshareFlags::NEWNET)?;
    let node = rustix::fs::open(c"/proc/thread-self/ns/net", OFlags::CLOEXEC, Mode::empty())?;
    unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)?;

    const VETH_INFO_PEER: u16 = 1;
    let pair = |first: u16, second: u16| bytemuck::cast::<_, u32>([first, second]);
    let flags = libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE;
    // Each attribute starts with its length in bytes, and an `ifinfomsg` is four words of zero.
    #[rustfmt::skip]
    let request: [u32; 19] = [
        76, pair(libc::RTM_NEWLINK, flags as u16), 0, 0,
        0, 0, 0, 0,
        pair(44, libc::IFLA_LINKINFO),
            pair(8, libc::IFLA_INFO_KIND), u32::from_ne_bytes(*b"veth"),
            pair(32, libc::IFLA_INFO_DATA),
                pair(28, VETH_INFO_PEER), 0, 0, 0, 0,
                    pair(8, libc::IFLA_NET_NS_FD), node.as_raw_fd() as u32,
    ];
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::net::send(&socket, bytemuck::bytes_of(&request), SendFlags::empty())?;
    // A header, and then the error.
    let mut answer = [0_i32; 5];
    rustix::net::recv(&socket, bytemuck::bytes_of_mut(&mut answer), RecvFlags::empty())?;
    if answer[4] == -libc::EPERM { Ok(()) } else { Err(Errno::EXIST) }
}
