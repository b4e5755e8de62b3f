//! evalguard's kernel programs: thin hooks around the decisions in `evalguard-common`.
//!
//! # Global functions
//!
//! The verifier walks an ordinary function once for each path that reaches it, and an exported one
//! once in all. So the large ones are exported (`no_mangle`), which keeps loading to milliseconds.
//! Such a function takes numbers, the context, and pointers to plain data that may be null, and
//! returns a number. It finds the job again for itself, and the flow too if that is to be a map's
//! key, which Linux 6.1 does not take from an argument. So a flow may have two references, as it
//! does whenever two hooks run at once, and the build tells the compiler so (`-Zmutable-noalias=no`).
//!
//! The body of each loop is one too. Linux 6.12 walks a callback until its state stops changing, and
//! a call to a global function makes it forget the cursor.

#![no_std]
#![no_main]

mod address;
mod guard;
mod hello;
mod maps;
mod packet;
mod report;
mod socket;
mod tcp;
mod udp;

use aya_ebpf::helpers::generated::bpf_set_retval;
use aya_ebpf::macros::{cgroup_skb, cgroup_sock, cgroup_sock_addr, cgroup_sockopt, socket_filter};
use aya_ebpf::programs::{SkBuffContext, SockAddrContext, SockContext, SockoptContext};
use evalguard_common::Protocol;
use evalguard_common::maps::{LOOKUP_TAG, PROBE_ANSWER, PROBE_OPTION};

use crate::address::{Call, V4, V6};
use crate::guard::Guard;
use crate::packet::Packet;

#[cgroup_sock(sock_create)]
fn eg_create(ctx: SockContext) -> i32 {
    socket::create(ctx.sock).into()
}

#[cgroup_sock(sock_release)]
fn eg_release(ctx: SockContext) -> i32 {
    socket::release(ctx.sock);
    1
}

#[cgroup_sock_addr(connect4)]
fn eg_connect4(ctx: SockAddrContext) -> i32 {
    V4(ctx.sock_addr).judge(address::connect)
}

#[cgroup_sock_addr(connect6)]
fn eg_connect6(ctx: SockAddrContext) -> i32 {
    V6(ctx.sock_addr).judge(address::connect)
}

#[cgroup_sock_addr(sendmsg4)]
fn eg_sendmsg4(ctx: SockAddrContext) -> i32 {
    V4(ctx.sock_addr).judge(address::aim_datagram)
}

#[cgroup_sock_addr(sendmsg6)]
fn eg_sendmsg6(ctx: SockAddrContext) -> i32 {
    V6(ctx.sock_addr).judge(address::aim_datagram)
}

#[cgroup_sock_addr(recvmsg4)]
fn eg_recvmsg4(ctx: SockAddrContext) -> i32 {
    address::disguise_peer(V4(ctx.sock_addr));
    1
}

#[cgroup_sock_addr(recvmsg6)]
fn eg_recvmsg6(ctx: SockAddrContext) -> i32 {
    address::disguise_peer(V6(ctx.sock_addr));
    1
}

#[cgroup_sock_addr(getpeername4)]
fn eg_peername4(ctx: SockAddrContext) -> i32 {
    address::disguise_peer(V4(ctx.sock_addr));
    1
}

#[cgroup_sock_addr(getpeername6)]
fn eg_peername6(ctx: SockAddrContext) -> i32 {
    address::disguise_peer(V6(ctx.sock_addr));
    1
}

#[cgroup_skb(egress)]
fn eg_egress(ctx: SkBuffContext) -> i32 {
    let mut packet = Packet::new(ctx.skb.skb);
    let Some(flow) = packet.flow() else { return 0 };
    let usual = packet.parse() && !packet.has_options;
    let mut live = false;
    let pass = Guard::with(flow.serial, |guard| {
        live = true;
        if !usual {
            packet::refuse_unusual(guard, flow);
            false
        } else if packet.to.protocol == Protocol::Tcp as u16 {
            tcp::send(guard, flow, &packet)
        } else {
            udp::send(guard, flow, &packet)
        }
    });
    (pass || (!live && usual && packet.only_closes(flow))).into()
}

#[cgroup_skb(ingress)]
fn eg_ingress(ctx: SkBuffContext) -> i32 {
    let mut packet = Packet::new(ctx.skb.skb);
    let Some(flow) = packet.flow() else { return 0 };
    if !packet.parse() {
        return 0;
    }
    let mut live = false;
    let pass = Guard::with(flow.serial, |guard| {
        live = true;
        if packet.to.protocol == Protocol::Tcp as u16 {
            tcp::receive(guard, flow, &packet)
        } else {
            udp::receive(guard, flow, &packet)
        }
    });
    (pass || (!live && packet.only_closes(flow))).into()
}

/// On the responder's UDP sockets: only what the egress hook tagged gets in.
#[socket_filter]
fn eg_responder(ctx: SkBuffContext) -> i64 {
    if Packet::new(ctx.skb.skb).tag() == LOOKUP_TAG { ctx.len().into() } else { 0 }
}

/// Attached for a moment, to learn which of a running job's sockets were made in its cgroup.
#[cgroup_sockopt(getsockopt)]
fn eg_probe(ctx: SockoptContext) -> i32 {
    // SAFETY: the context is valid while the program runs, and the helper takes only a number.
    unsafe {
        if (*ctx.sockopt).optname != PROBE_OPTION {
            return 1;
        }
        bpf_set_retval(-PROBE_ANSWER);
    }
    0
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 11] = *b"Apache-2.0\0";
