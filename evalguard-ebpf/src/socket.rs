//! A socket's birth and death, and who owns one.

use core::ffi::c_void;

use aya_ebpf::bindings::{BPF_F_CURRENT_NETNS, bpf_sock};
use aya_ebpf::helpers::generated as helpers;
use evalguard_common::event::Kind;
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::maps::own_packet_tag;
use evalguard_common::{Address, Destination, Protocol, Reason};

use crate::guard::{BY_NAME, note_process};
use crate::maps;
use crate::report::report;

const STREAM: u32 = 1;
const DATAGRAM: u32 = 2;
const MPTCP: u32 = 262;
const EPROTONOSUPPORT: i32 = 93;

/// Only TCP and UDP sockets come to be.
#[inline(always)]
pub fn create(socket: *mut bpf_sock) -> bool {
    let Some(flow) = maps::flow(socket, true) else { return false };
    flow.serial = maps::seat().serial;
    note_process(&mut flow.process);
    // SAFETY: the context is the socket being made.
    let (kind, protocol) = unsafe { ((*socket).type_, (*socket).protocol) };
    if (kind, protocol) == (STREAM, Protocol::Tcp as u32)
        || (kind, protocol) == (DATAGRAM, Protocol::Udp as u32)
    {
        flow.stage = Stage::FRESH;
        if kind == STREAM {
            // The egress hook never sees a SYN cookie, nor any IPv6 SYN-ACK before Linux 6.6.
            // SAFETY: this hook may write the field.
            unsafe { (*socket).priority = own_packet_tag(flow.serial) };
        }
        return true;
    }
    let mut what = Kind::DenySocket.with(Reason::Protocol as u8);
    if protocol == MPTCP {
        // Go asks for MPTCP by default, and takes TCP when it gets this error.
        what = Kind::NoMultipath.with(0);
        // SAFETY: it takes only a number.
        unsafe { helpers::bpf_set_retval(-EPROTONOSUPPORT) };
    }
    report(
        flow,
        what,
        &Destination { address: Address([0; 4]), port: kind as u16, protocol: protocol as u16 },
    );
    false
}

#[inline(always)]
pub fn release(socket: *mut bpf_sock) {
    if let Some(flow) = maps::flow(socket, false) {
        settle(flow);
    }
}

/// Logs a name-checked connection as allowed: its hello passed, or it ends without one.
#[inline(always)]
pub fn settle(flow: &mut Flow) {
    if flow.unreported != 0 {
        flow.unreported = 0;
        report(flow, BY_NAME, &flow.key.grant.to);
    }
}

/// Whose socket a packet would reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner(u64);

impl Owner {
    pub const NOBODY: Self = Self(0);
    pub const STRANGER: Self = Self(1);
    pub const JOB: Self = Self(2);

    /// The number of evalguard's own socket for this job, if that is the one.
    #[inline(always)]
    pub fn service(self) -> Option<u64> {
        (self.0 > 2).then_some(self.0)
    }
}

/// Looks in the network namespace of `context`, whose program must be able to look up sockets.
#[inline(never)]
pub fn owner(context: *mut c_void, serial: u64, from: &Destination, to: &Destination) -> Owner {
    let ports: u32 = bytemuck::cast([from.port.to_be(), to.port.to_be()]);
    let ([a, b, c, d], [e, f, g, h]) = (from.address.0, to.address.0);
    let tcp = to.protocol == Protocol::Tcp as u16;
    let socket = match to.address.is_v4() {
        true => look_up(context, tcp, &mut [d, h, ports]),
        false => look_up(context, tcp, &mut [a, b, c, d, e, f, g, h, ports]),
    };
    if socket.is_null() {
        return Owner::NOBODY;
    }
    let owner = match maps::flow(socket, false) {
        Some(flow) if flow.serial == serial && flow.stage == Stage::SERVICE => Owner(flow.meter),
        Some(flow) if flow.serial == serial => Owner::JOB,
        _ => Owner::STRANGER,
    };
    // SAFETY: the look-up took a reference.
    unsafe { helpers::bpf_sk_release(socket.cast()) };
    owner
}

/// Takes a reference to the socket that it finds. A function for each size, because Linux 6.1 forgets
/// the bounds of one that was chosen at run time and then spilled.
#[inline(never)]
fn look_up<const WORDS: usize>(context: *mut c_void, tcp: bool, tuple: &mut [u32; WORDS]) -> *mut bpf_sock {
    let (size, tuple, netns) =
        (size_of_val(tuple) as u32, tuple.as_mut_ptr().cast(), BPF_F_CURRENT_NETNS as u64);
    // SAFETY: the words are one family's half of a `bpf_sock_tuple`.
    unsafe {
        match tcp {
            true => helpers::bpf_sk_lookup_tcp(context, tuple, size, netns, 0),
            false => helpers::bpf_sk_lookup_udp(context, tuple, size, netns, 0),
        }
    }
}

/// The owner of the listener at `to`, whoever asks.
#[inline(always)]
pub fn listener(context: *mut c_void, serial: u64, to: &Destination) -> Owner {
    owner(context, serial, &Destination { port: 0, ..*to }, to)
}
