//! The hooks that see an address in a system call: they refuse at once, and redirect.

use aya_ebpf::bindings::bpf_sock_addr;
use aya_ebpf::helpers::generated::bpf_set_retval;
use evalguard_common::event::Kind;
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::hello::Reader;
use evalguard_common::maps::Span;
use evalguard_common::verdict::DNS_PORT;
use evalguard_common::{Address, Destination, Protocol, Reason, Route, Verdict};

use crate::guard::{Guard, note_process};
use crate::maps;
use crate::report::{report, unheard};
use crate::socket::{Owner, listener, settle};

const ECONNREFUSED: i32 = 111;

/// A system call's address. The verifier allows each program only its own family's fields, and
/// only at fixed offsets, which volatile access keeps the compiler from merging.
pub trait Call: Copy {
    fn context(self) -> *mut bpf_sock_addr;
    fn address(self) -> Address;
    fn set_address(self, address: Address);

    #[inline(always)]
    fn destination(self) -> Destination {
        let context = self.context();
        // SAFETY: the context is valid while the program runs.
        let (port, protocol) = unsafe {
            ((&raw const (*context).user_port).read_volatile(), (&raw const (*context).protocol).read_volatile())
        };
        Destination { address: self.address().routed(), port: u16::from_be(port as u16), protocol: protocol as u16 }
    }

    #[inline(always)]
    fn set_destination(self, to: &Destination) {
        self.set_address(to.address);
        // SAFETY: as above.
        unsafe { (&raw mut (*self.context()).user_port).write_volatile(to.port.to_be().into()) };
    }

    #[inline(always)]
    fn flow(self) -> Option<&'static mut Flow> {
        // SAFETY: as above.
        maps::flow(unsafe { (*self.context()).__bindgen_anon_1.sk }, false)
    }
}

#[derive(Clone, Copy)]
pub struct V4(pub *mut bpf_sock_addr);

#[derive(Clone, Copy)]
pub struct V6(pub *mut bpf_sock_addr);

impl Call for V4 {
    #[inline(always)]
    fn context(self) -> *mut bpf_sock_addr {
        self.0
    }

    #[inline(always)]
    fn address(self) -> Address {
        // SAFETY: the context is valid while the program runs.
        Address::v4(unsafe { (&raw const (*self.0).user_ip4).read_volatile() })
    }

    #[inline(always)]
    fn set_address(self, address: Address) {
        // SAFETY: as above.
        unsafe { (&raw mut (*self.0).user_ip4).write_volatile(address.0[3]) };
    }
}

impl Call for V6 {
    #[inline(always)]
    fn context(self) -> *mut bpf_sock_addr {
        self.0
    }

    #[inline(always)]
    fn address(self) -> Address {
        // SAFETY: the context is valid while the program runs.
        let word = |index: usize| unsafe { (&raw const (*self.0).user_ip6[index]).read_volatile() };
        Address([word(0), word(1), word(2), word(3)])
    }

    #[inline(always)]
    fn set_address(self, address: Address) {
        for (index, word) in address.0.into_iter().enumerate() {
            // SAFETY: as above.
            unsafe { (&raw mut (*self.0).user_ip6[index]).write_volatile(word) };
        }
    }
}

/// A UDP `connect` sends nothing, so it is neither judged nor charged: its packets are.
#[inline(always)]
pub fn connect(call: impl Call) -> bool {
    let Some(flow) = call.flow() else { return false };
    let Some(guard) = Guard::of(flow) else { return false };
    let to = call.destination();
    if to.protocol == Protocol::Udp as u16 {
        aim(call, &guard, flow, &to);
        return true;
    }
    if to.protocol != Protocol::Tcp as u16 || flow.stage == Stage::CANARY {
        return false;
    }

    // The kernel calls this only on a closed socket, which may have been connected before.
    settle(&guard, flow);
    note_process(&mut flow.process);
    (flow.stage, flow.meter, flow.synced, flow.reader) = (Stage::FRESH, 0, 0, Reader::default());
    (flow.key.grant.table, flow.key.grant.to, flow.disguise.port) = (guard.table, to, 0);

    let mut verdict = Verdict::Resolver;
    if to.port != DNS_PORT {
        let rules = guard.rules();
        let mut here = Owner::STRANGER;
        if rules.spans(Span::Sibling, &to.address) {
            flow.stage = Stage::SIBLING;
            return true;
        } else if rules.is_here(&to) {
            here = listener(call.context().cast(), flow.serial, &to);
        }
        if here == Owner::JOB {
            flow.stage = Stage::OWN;
            return true;
        }
        flow.meter = guard.decide(&to, &mut verdict);
        if here == Owner::NOBODY && verdict == Verdict::Deny(Reason::Loopback) {
            report(&guard, flow, Kind::Vacant.with(0), &to);
            // A job that waits for its own server to start gets the error that it expects.
            // SAFETY: it takes only a number.
            unsafe { bpf_set_retval(-ECONNREFUSED) };
            return false;
        }
    }

    let service = guard.seat.ports.service(&to);
    let redirected = matches!(verdict, Verdict::Resolver | Verdict::Allow(Route::Gateway));
    if redirected && listener(call.context().cast(), flow.serial, &service).service().is_none() {
        unheard(&guard);
        return false;
    }
    if matches!(verdict, Verdict::Allow(_)) && !guard.admit_connect() {
        verdict = Verdict::Deny(Reason::Budget);
    }
    let what = match verdict {
        Verdict::Deny(reason) => Kind::Deny.with(reason as u8),
        Verdict::Allow(Route::Address) => {
            flow.stage = Stage::DIRECT;
            Kind::Allow.with(Route::Address as u8)
        }
        Verdict::Allow(Route::Name) => {
            (flow.stage, flow.unreported, flow.awaits_server) = (Stage::HELLO, 1, 1);
            return true;
        }
        Verdict::Allow(Route::Gateway) | Verdict::Resolver => {
            flow.stage = if verdict == Verdict::Resolver { Stage::LOOKUP } else { Stage::GATEWAY };
            (flow.disguise, flow.meter) = (to, 0);
            call.set_destination(&service);
            return true;
        }
    };
    report(&guard, flow, what, &to);
    flow.stage == Stage::DIRECT
}

/// `sendto` on a UDP socket. Whether a local destination is the job's own is left to the egress
/// hook, which sees the source address too.
#[inline(always)]
pub fn aim_datagram(call: impl Call) -> bool {
    let Some(flow) = call.flow() else { return false };
    let Some(guard) = Guard::of(flow) else { return false };
    let to = call.destination();
    aim(call, &guard, flow, &to);
    let rules = guard.rules();
    if rules.is_here(&to) || rules.spans(Span::Sibling, &to.address) {
        return true;
    }
    let mut verdict = Verdict::Resolver;
    guard.decide(&to, &mut verdict);
    let Verdict::Deny(reason) = verdict else { return true };
    report(&guard, flow, Kind::Deny.with(reason as u8), &to);
    false
}

/// Notes where a UDP socket points, and redirects it if that is a resolver.
#[inline(always)]
fn aim(call: impl Call, guard: &Guard, flow: &mut Flow, to: &Destination) {
    note_process(&mut flow.process);
    let aimed = &mut flow.key.grant.to;
    if aimed.protocol == 0 {
        *aimed = *to;
    } else if *aimed != *to {
        flow.roams = 1;
    }
    if to.port == DNS_PORT {
        (flow.disguise, flow.roams) = (*to, 1);
        call.set_destination(&guard.seat.ports.service(to));
    }
}

/// Shows the job the peer that it asked for. Resolvers discard answers from any other.
#[inline(always)]
pub fn disguise_peer(call: impl Call) {
    if let Some(flow) = call.flow()
        && flow.disguise.port != 0
        && call.destination() == maps::seat().ports.service(&flow.disguise)
    {
        call.set_destination(&flow.disguise);
    }
}
