//! The hooks that see an address in a system call: they refuse at once, and redirect.

use aya_ebpf::bindings::bpf_sock_addr;
use aya_ebpf::helpers::generated::{bpf_set_retval, bpf_setsockopt};
use evalguard_common::event::Kind;
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::hello::Reader;
use evalguard_common::maps::Span;
use evalguard_common::verdict::DNS_PORT;
use evalguard_common::{Address, Destination, Protocol, Reason};

use crate::guard::{BY_ADDRESS, BY_GATEWAY, BY_NAME, Guard, LOOKUP, denial, note_process};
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
            (
                (&raw const (*context).user_port).read_volatile(),
                (&raw const (*context).protocol).read_volatile(),
            )
        };
        Destination {
            address: self.address().routed(),
            port: u16::from_be(port as u16),
            protocol: protocol as u16,
        }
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

    #[inline(always)]
    fn judge(self, hook: impl FnOnce(Self, &Guard, &mut Flow) -> bool) -> i32 {
        self.flow().is_some_and(|flow| Guard::with(flow.serial, |guard| hook(self, guard, flow))).into()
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
pub fn connect<C: Call>(call: C, guard: &Guard, flow: &mut Flow) -> bool {
    let to = call.destination();
    if to.protocol == Protocol::Udp as u16 {
        aim(call, guard, flow, &to);
        return true;
    }
    if to.protocol != Protocol::Tcp as u16 || flow.stage == Stage::CANARY {
        return false;
    }

    // The kernel calls this only on a closed socket, which may have been connected before.
    settle(flow);
    note_process(&mut flow.process);
    (flow.stage, flow.meter, flow.synced, flow.reader) = (Stage::FRESH, 0, 0, Reader::default());
    (flow.key.grant.table, flow.key.grant.to, flow.disguise.port) = (guard.table, to, 0);

    let mut what = LOOKUP;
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
        what = guard.decide(&to, flow);
        if here == Owner::NOBODY && what == denial(Reason::Loopback) {
            // A job that waits for its own server to start gets the error that it expects.
            what = Kind::Vacant.with(0);
            // SAFETY: it takes only a number.
            unsafe { bpf_set_retval(-ECONNREFUSED) };
        }
    }

    let service = guard.seat.ports.service(&to);
    if (what == LOOKUP || what == BY_GATEWAY)
        && listener(call.context().cast(), flow.serial, &service).service().is_none()
    {
        unheard(guard);
        return false;
    }
    if what.is(Kind::Allow) && !guard.admit_connect() {
        what = denial(Reason::Budget);
    }
    match what {
        BY_NAME => (flow.stage, flow.unreported, flow.awaits_server) = (Stage::HELLO, 1, 1),
        BY_GATEWAY | LOOKUP => {
            flow.stage = if what == LOOKUP { Stage::LOOKUP } else { Stage::GATEWAY };
            (flow.disguise, flow.meter) = (to, 0);
            call.set_destination(&service);
            stop_pacing(call);
        }
        BY_ADDRESS => {
            flow.stage = Stage::DIRECT;
            report(flow, what, &to);
        }
        _ => {
            report(flow, what, &to);
            return false;
        }
    }
    true
}

/// Loopback has no congestion, and a node's default may be BBR, which paces with timers.
#[inline(always)]
fn stop_pacing(call: impl Call) {
    const TCP_CONGESTION: i32 = 13;
    let mut name = *b"reno";
    // SAFETY: the name has the stated size. A failure leaves the socket as it was.
    unsafe {
        bpf_setsockopt(
            call.context().cast(),
            Protocol::Tcp as i32,
            TCP_CONGESTION,
            name.as_mut_ptr().cast(),
            4,
        )
    };
}

/// `sendto` on a UDP socket. Whether a local destination is the job's own is left to the egress
/// hook, which sees the source address too.
#[inline(always)]
pub fn aim_datagram<C: Call>(call: C, guard: &Guard, flow: &mut Flow) -> bool {
    let to = call.destination();
    // A connected socket comes here with no address when it sends control messages.
    if to.port == 0 {
        return true;
    }
    aim(call, guard, flow, &to);
    let rules = guard.rules();
    if rules.is_here(&to) || rules.spans(Span::Sibling, &to.address) {
        return true;
    }
    let what = guard.decide(&to, flow);
    if what.is_denial() {
        report(flow, what, &to);
    }
    !what.is_denial()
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
