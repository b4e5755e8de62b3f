//! The `name` check: a connection's first bytes, read as they leave.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::generated::bpf_loop;
use evalguard_common::Reason;
use evalguard_common::event::Kind;
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::hello::Finding;
use evalguard_common::maps::Lookup;

use crate::guard::Guard;
use crate::maps::Maps;
use crate::packet::{Packet, URG, load};
use crate::socket::settle;
use crate::tcp::doom;

/// Reads the last `fresh` bytes of a segment as TLS, and says whether it may leave.
#[inline(always)]
pub fn inspect(guard: &Guard, flow: &mut Flow, packet: &Packet, fresh: u32) -> bool {
    // Bytes before this segment have not been read: TCP sends them again, and then this one.
    if fresh > packet.length {
        return false;
    }
    let end = packet.payload + packet.length;
    // SAFETY: the pointer is the context.
    let passed = unsafe { eg_read_hello(packet.context().cast(), end - fresh, end) } != 0;
    // The server would take an urgent byte out of the stream, and read another hello than ours.
    if !passed || packet.flags & URG != 0 {
        doom(guard, flow, Kind::DenyHello.with(Reason::NameMismatch as u8));
        return false;
    }
    if flow.reader.has_hello() {
        settle(flow);
    }
    true
}

/// A pass over a segment's new bytes.
struct Pass<'a> {
    skb: *mut __sk_buff,
    flow: &'a mut Flow,
    at: u32,
    end: u32,
    /// Set once every byte has passed.
    passed: u32,
}

/// # Safety
/// See "Global functions" in `main.rs`.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn eg_read_hello(skb: *mut __sk_buff, at: u32, end: u32) -> u32 {
    let Some(flow) = Packet::new(skb).flow() else { return 0 };
    let mut pass = Pass { skb, flow, at, end, passed: (at == end).into() };
    // SAFETY: the callback's second argument is a `Pass`, which outlives the call.
    unsafe { bpf_loop(end - at, inspect_step as *mut _, (&raw mut pass).cast(), 0) };
    pass.passed
}

/// Returns 1 to end the pass.
extern "C" fn inspect_step(_index: u32, pass: &mut Pass<'_>) -> i64 {
    let (skb, at) = (pass.skb, pass.at);
    let peek = || {
        let mut byte = 0;
        load(skb, at, &mut byte);
        byte
    };
    let flow = &mut *pass.flow;
    let (taken, mut finding) = flow.reader.step(pass.end - at, peek, &mut flow.key.name);
    pass.at = at + taken;
    if finding == Finding::Name || finding == Finding::Hello {
        match Maps.name(&flow.key) {
            Some(meter) => flow.meter = meter,
            None => finding = Finding::Refuse,
        }
    }
    match finding {
        Finding::Refuse => return 1,
        Finding::End => flow.stage = Stage::NAMED,
        _ if pass.at < pass.end => return 0,
        _ => {}
    }
    pass.passed = 1;
    1
}
