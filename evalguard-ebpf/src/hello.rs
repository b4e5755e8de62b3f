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
    let passed = fresh == 0 || unsafe { eg_read_hello(packet.context().cast(), end - fresh, end) } != 0;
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
    cursor: Cursor,
}

/// How many bytes are copied from the packet at a time. With its headers, no segment is shorter.
const WINDOW: usize = 40;

#[repr(C)]
struct Cursor {
    at: u32,
    end: u32,
    refused: u32,
    /// Where in the packet the window's bytes end.
    copied: u32,
    /// It has room for a whole word at its last byte.
    window: [u8; WINDOW + 4],
}

impl Cursor {
    /// The four bytes at a place in the packet, which is never before the last one asked for.
    #[inline(always)]
    fn peek(&mut self, skb: *mut __sk_buff, place: u32) -> Option<u32> {
        if self.copied < self.end.min(place + 4) {
            self.copied = self.end.min(place + WINDOW as u32);
            load(skb, self.copied - WINDOW as u32, self.window.first_chunk_mut::<WINDOW>()?);
        }
        let rest = self.window.get((place + WINDOW as u32 - self.copied) as usize..)?;
        Some(u32::from_be_bytes(*rest.first_chunk()?))
    }
}

/// # Safety
/// See "Global functions" in `main.rs`.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn eg_read_hello(skb: *mut __sk_buff, at: u32, end: u32) -> u32 {
    let Some(flow) = Packet::new(skb).flow() else { return 0 };
    let mut pass = Pass { skb, flow, cursor: Cursor { at, end, refused: 0, copied: 0, window: [0; _] } };
    // SAFETY: the callback's second argument is a `Pass`, which outlives the call.
    unsafe { bpf_loop(end - at, read_more as *mut _, (&raw mut pass).cast(), 0) };
    (pass.cursor.at == end && pass.cursor.refused == 0).into()
}

/// Returns 1 to end the pass.
extern "C" fn read_more(_index: u32, pass: &mut Pass<'_>) -> i64 {
    // SAFETY: the pointers are the context and two references.
    let named = unsafe { eg_read_field(pass.skb, pass.flow, &raw mut pass.cursor) } != 0;
    if named {
        match Maps.name(&pass.flow.key) {
            Some(meter) => pass.flow.meter = meter,
            None => pass.cursor.refused = 1,
        }
    }
    (pass.cursor.refused != 0 || pass.cursor.at >= pass.cursor.end).into()
}

/// Takes one step of the reader, and says whether there is a name to check.
///
/// # Safety
/// See "Global functions" in `main.rs`.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn eg_read_field(skb: *mut __sk_buff, flow: *mut Flow, cursor: *mut Cursor) -> u32 {
    // SAFETY: each is null or valid.
    let (Some(flow), Some(cursor)) = (unsafe { (flow.as_mut(), cursor.as_mut()) }) else { return 0 };
    let (at, end) = (cursor.at, cursor.end);
    let peek = |offset| cursor.peek(skb, at + offset).unwrap_or(0);
    let (taken, finding) = flow.reader.step(end - at, peek, &mut flow.key.name);
    cursor.at = at + taken;
    match finding {
        Finding::Name | Finding::Hello => return 1,
        Finding::Refuse => cursor.refused = 1,
        Finding::End => (flow.stage, cursor.at) = (Stage::NAMED, cursor.end),
        Finding::Nothing => {}
    }
    0
}
