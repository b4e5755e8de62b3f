//! UDP datagrams. Each one is judged, and a refusal reaches the sender as EPERM.

use evalguard_common::budget::Limit;
use evalguard_common::event::{Event, Kind};
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::maps::{LOOKUP_TAG, Span, own_packet_tag};
use evalguard_common::verdict::{DNS_PORT, Rules};
use evalguard_common::{Destination, Reason, Route, Verdict};

use crate::guard::Guard;
use crate::packet::Packet;
use crate::report::{report, unheard};
use crate::socket::{Owner, owner};

#[inline(always)]
pub fn send(guard: &Guard, flow: &mut Flow, packet: &Packet) -> bool {
    if flow.stage != Stage::FRESH {
        return false;
    }
    let mut here = Owner::STRANGER;
    if packet.is_on_loopback() {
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
    let mut verdict = Verdict::Resolver;
    flow.meter = guard.decide(&to, &mut verdict);
    let what = match verdict {
        Verdict::Allow(Route::Address) => match charge(guard, flow, &to) {
            Charge::Paid => None,
            Charge::New => Some(Kind::Allow.with(Route::Address as u8)),
            Charge::Refused => Some(Kind::Deny.with(Reason::Budget as u8)),
        },
        // Nobody could hear it: it may be the answer to one of the job's own clients, now gone.
        Verdict::Deny(Reason::Loopback) if here == Owner::NOBODY => Some(Kind::Vacant.with(0)),
        Verdict::Deny(reason) => Some(Kind::Deny.with(reason as u8)),
        _ => Some(Kind::Deny.with(Reason::Protocol as u8)),
    };
    if let Some(what) = what {
        report(guard, flow, what, &to);
        if !what.is(Kind::Allow) {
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
    report(guard, flow, Kind::DenyInbound.with(Reason::Port as u8), &Destination { port: packet.to.port, ..*from });
    false
}

enum Charge {
    Paid,
    New,
    Refused,
}

/// A socket's first datagram to a destination is a connect. It remembers its last eight.
#[inline(never)]
fn charge(guard: &Guard, flow: &mut Flow, to: &Destination) -> Charge {
    let hash = (Event { to: *to, ..Event::default() }.hash(guard.job.seed.get()) >> 32) as u32 | 1;
    if flow.charged.contains(&hash) {
        return Charge::Paid;
    }
    if !guard.admit_connect() {
        return Charge::Refused;
    }
    let [a, b, c, d, e, f, g, _] = flow.charged;
    flow.charged = [hash, a, b, c, d, e, f, g];
    Charge::New
}
