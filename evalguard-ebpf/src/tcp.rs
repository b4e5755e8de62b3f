//! TCP segments. They are judged by what `connect` decided for their socket, not by their address,
//! which NAT or another program may have changed since.

use aya_ebpf::bindings::{__sk_buff, BPF_TCP_LISTEN, BPF_TCP_SYN_SENT, bpf_tcp_sock};
use aya_ebpf::helpers::generated as helpers;
use evalguard_common::budget::Limit;
use evalguard_common::event::{Kind, What};
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::hello::{SERVER_PREFIX, is_final_server_hello};
use evalguard_common::maps::{MapRules, Span, Table, own_packet_tag};
use evalguard_common::{Destination, Reason, Route};

use crate::guard::{Guard, denial, now};
use crate::hello::inspect;
use crate::maps::Maps;
use crate::packet::{ACK, FIN, Packet, RST, SYN};
use crate::report::{report, unheard};
use crate::socket::{Owner, listener, owner};

#[inline(always)]
pub fn send(guard: &Guard, flow: &mut Flow, packet: &Packet) -> bool {
    // The socket has had the tag since its birth. Only packets to the job itself keep it.
    if packet.tag() == own_packet_tag(flow.serial) {
        packet.set_tag(0);
    }
    if flow.stage == Stage::LISTENER {
        // A listener only answers what `knock` let in.
        if packet.state == BPF_TCP_LISTEN {
            if packet.is_on_loopback() {
                packet.set_tag(own_packet_tag(flow.serial));
            }
            return true;
        }
        classify_accepted(guard, flow, packet, false);
    }
    let stage = flow.stage;
    if packet.flags & (SYN | ACK) == SYN {
        if (stage == Stage::OWN || stage == Stage::LOOKUP || stage == Stage::GATEWAY)
            && !arrives(guard, flow, packet)
        {
            return false;
        }
        if flow.synced == 0 {
            (flow.next_sent, flow.synced) = (packet.sequence, 1);
        }
    }
    if stage == Stage::OWN {
        packet.set_tag(own_packet_tag(flow.serial));
    }
    if stage == Stage::OWN || stage == Stage::LOOKUP {
        // A connected socket can still be bound to another device.
        return packet.is_on_loopback();
    }
    if stage == Stage::SIBLING {
        return true;
    }
    if packet.flags & RST != 0 && packet.length == 0 {
        return true;
    }
    if !is_open(guard, flow, packet) {
        return false;
    }
    let end = packet.sequence.wrapping_add(packet.length);
    let fresh = advance(flow.next_sent, end, packet);
    if flow.stage == Stage::HELLO && !inspect(guard, flow, packet, fresh) {
        return false;
    }
    flow.next_sent = flow.next_sent.wrapping_add(fresh);
    guard.admit_bytes(flow, Limit::Sent, fresh.into())
}

#[inline(always)]
pub fn receive(guard: &Guard, flow: &mut Flow, packet: &Packet) -> bool {
    let state = packet.state;
    if state == BPF_TCP_LISTEN {
        return knock(guard, flow, packet);
    }
    if flow.stage == Stage::LISTENER {
        classify_accepted(guard, flow, packet, true);
    }
    let stage = flow.stage;
    if stage == Stage::OWN && packet.flags & SYN != 0 {
        // On a port that it shares with a stranger (SO_REUSEPORT), the job can steer a SYN past any
        // look-up. Only its own listener's answer has the tag.
        return packet.tag() == own_packet_tag(flow.serial);
    }
    if stage == Stage::OWN || stage == Stage::SIBLING || stage == Stage::LOOKUP {
        return true;
    }
    if packet.flags & RST != 0 {
        return true;
    }
    if !is_open(guard, flow, packet) {
        return false;
    }
    if state == BPF_TCP_SYN_SENT {
        // Only the handshake's answer matters yet, and it says where the server's bytes start.
        flow.next_received = packet.sequence;
    }
    let end = packet.sequence.wrapping_add(packet.length);
    let mut fresh = advance(flow.next_received, end, packet);
    if fresh > packet.length {
        // It lies beyond a gap, or anywhere at all: TCP has yet to check it. Only its own bytes count.
        let taken = match tcp_socket(packet) {
            Some(tcp) => tcp.rcv_nxt,
            None => return false,
        };
        flow.next_received = flow.next_received.wrapping_add(advance(flow.next_received, taken, packet));
        fresh = advance(flow.next_received, end, packet);
        if fresh > packet.length {
            return guard.admit_bytes(flow, Limit::Received, packet.length.into());
        }
    }
    if fresh != 0 && flow.stage == Stage::HELLO && flow.awaits_server != 0 {
        flow.awaits_server = 0;
        let mut first = [0; SERVER_PREFIX];
        let at_start = fresh == packet.length && packet.load(packet.payload, &mut first);
        if at_start && flow.reader.has_hello() && is_final_server_hello(&first) {
            flow.stage = Stage::NAMED;
        }
    }
    flow.next_received = flow.next_received.wrapping_add(fresh);
    guard.admit_bytes(flow, Limit::Received, fresh.into())
}

#[inline(always)]
fn tcp_socket(packet: &Packet) -> Option<&bpf_tcp_sock> {
    // SAFETY: the result is null or a TCP socket.
    unsafe { helpers::bpf_tcp_sock(packet.socket()?).as_ref() }
}

/// Stops a connection for good, and has user space destroy its socket so that the job does not hang.
#[inline(never)]
pub fn doom(guard: &Guard, flow: &mut Flow, what: What) {
    if what.is_denial() && flow.unreported != 0 {
        flow.unreported = 0;
        guard.budgets.refund_connect();
    }
    flow.stage = Stage::DOOMED;
    guard.job.doomed.add(1);
    report(flow, what, &flow.key.grant.to);
}

/// How far a segment that ends at `end` takes a stream. Retransmitted bytes are counted once.
#[inline(always)]
fn advance(next: u32, end: u32, packet: &Packet) -> u32 {
    if packet.length == 0 { 0 } else { (end.wrapping_sub(next) as i32).max(0) as u32 }
}

/// Whether the flow is an outside connection that the policy in force allows.
#[inline(always)]
fn is_open(guard: &Guard, flow: &mut Flow, packet: &Packet) -> bool {
    if !flow.stage.is_outside() || (flow.key.grant.table != guard.table && !rejudge(guard, packet)) {
        return false;
    }
    if flow.synced == 0 {
        // Accepted, or open before the job was guarded: counting starts here.
        let Some(tcp) = tcp_socket(packet) else { return false };
        (flow.next_sent, flow.next_received, flow.synced) = (tcp.snd_nxt, tcp.rcv_nxt, 1);
    }
    true
}

/// The supervisor that swapped the policy destroys the sockets that do not survive.
#[inline(always)]
fn rejudge(guard: &Guard, packet: &Packet) -> bool {
    // SAFETY: the pointer is the context.
    unsafe { eg_rejudge(packet.context().cast(), guard.table.0) != 0 }
}

/// # Safety
/// See "Global functions" in `main.rs`.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn eg_rejudge(skb: *mut __sk_buff, table: u32) -> u32 {
    let Some(flow) = Packet::new(skb).flow() else { return 0 };
    let survives = flow.survives(&mut MapRules::new(Maps, Table(table)));
    if !survives {
        flow.stage = Stage::DOOMED;
    }
    survives.into()
}

/// Whether a SYN for a local socket is about to reach the one that `connect` found.
#[inline(always)]
fn arrives(guard: &Guard, flow: &mut Flow, packet: &Packet) -> bool {
    let mut found = Owner::STRANGER;
    if packet.is_on_loopback() {
        found = owner(packet.context(), flow.serial, &packet.from, &packet.to);
        if found == Owner::NOBODY {
            // An old connection in TIME-WAIT hides the listener.
            found = listener(packet.context(), flow.serial, &packet.to);
        }
    }
    match found.service() {
        Some(service) if flow.stage != Stage::OWN => packet.note_origin(flow, service),
        // With no listener left, the kernel answers with a reset.
        _ if flow.stage == Stage::OWN && (found == Owner::JOB || found == Owner::NOBODY) => {}
        _ => {
            let mut what = denial(Reason::Loopback);
            if flow.stage != Stage::OWN {
                unheard(guard);
                what = Kind::Wake.with(0);
                if found == Owner::NOBODY {
                    return true;
                }
            }
            doom(guard, flow, what);
            return false;
        }
    }
    true
}

/// A packet for a listener: from the job itself, or to a port that the policy publishes.
#[inline(always)]
fn knock(guard: &Guard, flow: &mut Flow, packet: &Packet) -> bool {
    // Whatever the socket did before it listened, its children must not inherit a verdict.
    (flow.stage, flow.synced, flow.unreported, flow.meter, flow.disguise.port) =
        (Stage::LISTENER, 0, 0, 0, 0);
    let rules = guard.rules();
    if packet.tag() == own_packet_tag(flow.serial) || rules.spans(Span::Sibling, &packet.from.address) {
        return true;
    }
    let reason = match rules.listens(packet.to.port) {
        true if !guard.budgets.is_tripped(now()) => {
            // With Fast Open, a deferred accept or a lost ACK, the first bytes come this way.
            return guard.admit_bytes(flow, Limit::Received, packet.length.into());
        }
        true => Reason::Budget,
        false => Reason::Port,
    };
    if packet.flags & (SYN | ACK | RST | FIN) == SYN {
        let from = Destination { port: packet.to.port, ..packet.from };
        report(flow, Kind::DenyInbound.with(reason as u8), &from);
    }
    false
}

/// Decides, on its first packet, whether an accepted connection is the job's own or from outside.
#[inline(never)]
fn classify_accepted(guard: &Guard, flow: &mut Flow, packet: &Packet, incoming: bool) {
    let (local, peer) = if incoming { (&packet.to, &packet.from) } else { (&packet.from, &packet.to) };
    let own = match incoming {
        true => packet.tag() == own_packet_tag(flow.serial),
        false => packet.is_on_loopback() && owner(packet.context(), flow.serial, local, peer) == Owner::JOB,
    };
    // SAFETY: the verifier proves that it is a socket. The packet's own port may be NAT's.
    let port = packet.socket().map_or(0, |socket| unsafe { (*socket).src_port }) as u16;
    let rules = guard.rules();
    if own {
        flow.stage = Stage::OWN;
    } else if rules.spans(Span::Sibling, &peer.address) {
        flow.stage = Stage::SIBLING;
    } else if rules.listens(port) {
        flow.stage = Stage::INBOUND;
        (flow.key.grant.table, flow.key.grant.to) = (guard.table, Destination { port, ..*peer });
        report(flow, Kind::AllowInbound.with(Route::Address as u8), &flow.key.grant.to);
    }
}
