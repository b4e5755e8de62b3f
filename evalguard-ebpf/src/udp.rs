//! UDP datagrams. Each one is judged, and a refusal reaches the sender as EPERM.

use evalguard_common::budget::Limit;
use evalguard_common::event::{Kind, What, hash_destination};
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::maps::{LOOKUP_TAG, Span, own_packet_tag};
use evalguard_common::verdict::{DNS_PORT, Rules};
use evalguard_common::{Address, Destination, Reason, Route};

use crate::guard::{BY_ADDRESS, Guard, denial};
use crate::packet::Packet;
use crate::report::{report, unheard};
use crate::socket::{Owner, owner};

const LOOPBACK_BROADCAST: Address = Address::v4(0x7fff_ffff_u32.to_be());

#[inline(always)]
pub fn send(guard: &Guard, flow: &mut Flow, packet: &Packet) -> bool {
    if flow.stage != Stage::FRESH {
        return false;
    }
    let mut here = Owner::STRANGER;
    // A broadcast or multicast would reach every socket on the port, not only the one found.
    if packet.is_on_loopback() && guard.rules().is_here(&packet.to) && packet.to.address != LOOPBACK_BROADCAST
    {
        here = owner(packet.context(), flow.serial, &packet.from, &packet.to);
        if here == Owner::JOB {
            packet.set_tag(own_packet_tag(flow.serial));
            return true;
        } else if let Some(service) = here.service() {
            packet.note_origin(flow, service);
            packet.set_tag(LOOKUP_TAG);
            return true;
        } else if flow.disguise.port == DNS_PORT && packet.to == guard.seat.ports.service(&packet.to) {
            unheard(guard);
            return false;
        }
    }
    if guard.rules().spans(Span::Sibling, &packet.to.address) {
        return true;
    }

    // A socket that has only ever had one destination is judged by that, which NAT cannot hide.
    let aimed = flow.roams == 0 && flow.key.grant.to.protocol != 0;
    let to = if aimed { flow.key.grant.to } else { packet.to };
    let what = match guard.decide(&to, flow) {
        BY_ADDRESS => charge(guard, flow, &to),
        // It may be the answer to one of the job's own clients, now gone.
        what if what == denial(Reason::Loopback) && here == Owner::NOBODY => Kind::Vacant.with(0),
        what if what.is_denial() => what,
        _ => denial(Reason::Protocol),
    };
    if what != PAID {
        report(flow, what, &to);
        if what != BY_ADDRESS {
            return false;
        }
    }
    guard.admit_bytes(flow, Limit::Sent, packet.length.into())
}

#[inline(always)]
pub fn receive(guard: &Guard, flow: &mut Flow, packet: &Packet) -> bool {
    if flow.stage != Stage::FRESH {
        return false;
    }
    let from = &packet.from;
    let answer = packet.is_on_loopback() && *from == guard.seat.ports.service(from);
    let mut rules = guard.rules();
    if answer || packet.tag() == own_packet_tag(flow.serial) || rules.spans(Span::Sibling, &from.address) {
        return true;
    }
    // An answer from a load balancer's backend still has that backend's address here.
    let aimed = flow.roams == 0 && flow.key.grant.to.protocol != 0;
    if rules.opened(if aimed { &flow.key.grant.to } else { from }) == Some(Route::Address) {
        flow.meter = rules.meter;
        return guard.admit_bytes(flow, Limit::Received, packet.length.into());
    }
    report(flow, Kind::DenyInbound.with(Reason::Port as u8), &Destination { port: packet.to.port, ..*from });
    false
}

/// What [`charge`] says of a destination that was charged before.
const PAID: What = Kind::Wake.with(0);

/// A socket's first datagram to a destination is a connect. It remembers its last eight.
#[inline(always)]
fn charge(guard: &Guard, flow: &mut Flow, to: &Destination) -> What {
    let hash = (hash_destination(to, guard.job.seed.get()) >> 32) as u32 | 1;
    if flow.charged.contains(&hash) {
        return PAID;
    }
    if !guard.admit_connect() {
        return denial(Reason::Budget);
    }
    // `next_sent` has no other use on a UDP socket.
    flow.next_sent = flow.next_sent.wrapping_add(1);
    flow.charged[flow.next_sent as usize % 8] = hash;
    BY_ADDRESS
}
