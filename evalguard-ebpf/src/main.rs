//! evalguard's kernel programs: thin hooks around the decisions in `evalguard-common`.

#![no_std]
#![no_main]

mod address;
mod guard;
mod maps;
mod packet;
mod report;
mod socket;
mod tcp;
mod udp;

use aya_ebpf::macros::{cgroup_skb, cgroup_sock, cgroup_sock_addr, socket_filter};
use aya_ebpf::programs::{SkBuffContext, SockAddrContext, SockContext};
use evalguard_common::Protocol;
use evalguard_common::maps::LOOKUP_TAG;

use crate::address::{V4, V6};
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
    address::connect(V4(ctx.sock_addr)).into()
}

#[cgroup_sock_addr(connect6)]
fn eg_connect6(ctx: SockAddrContext) -> i32 {
    address::connect(V6(ctx.sock_addr)).into()
}

#[cgroup_sock_addr(sendmsg4)]
fn eg_sendmsg4(ctx: SockAddrContext) -> i32 {
    address::aim_datagram(V4(ctx.sock_addr)).into()
}

#[cgroup_sock_addr(sendmsg6)]
fn eg_sendmsg6(ctx: SockAddrContext) -> i32 {
    address::aim_datagram(V6(ctx.sock_addr)).into()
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
    let parsed = packet.parse();
    let Some(guard) = Guard::of(flow) else { return (parsed && packet.only_closes(flow)).into() };
    let pass = if !parsed || packet.has_options {
        packet::refuse_unusual(&guard, flow);
        false
    } else if packet.to.protocol == Protocol::Tcp as u16 {
        tcp::send(&guard, flow, &packet)
    } else {
        udp::send(&guard, flow, &packet)
    };
    pass.into()
}

#[cgroup_skb(ingress)]
fn eg_ingress(ctx: SkBuffContext) -> i32 {
    let mut packet = Packet::new(ctx.skb.skb);
    let Some(flow) = packet.flow() else { return 0 };
    if !packet.parse() {
        return 0;
    }
    let Some(guard) = Guard::of(flow) else { return packet.only_closes(flow).into() };
    let pass = if packet.to.protocol == Protocol::Tcp as u16 {
        tcp::receive(&guard, flow, &packet)
    } else {
        udp::receive(&guard, flow, &packet)
    };
    pass.into()
}

/// On the responder's UDP sockets: only what the egress hook tagged gets in.
#[socket_filter]
fn eg_responder(ctx: SkBuffContext) -> i64 {
    if Packet::new(ctx.skb.skb).tag() == LOOKUP_TAG { ctx.len().into() } else { 0 }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 11] = *b"Apache-2.0\0";
