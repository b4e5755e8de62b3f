//! A packet's headers, as the egress and ingress hooks see them.

use core::ffi::c_void;

use aya_ebpf::bindings::{__sk_buff, bpf_sock};
use aya_ebpf::helpers::generated as helpers;
use bytemuck::Pod;
use evalguard_common::flow::{Flow, Stage};
use evalguard_common::maps::{Origin, OriginKey};
use evalguard_common::{Address, Destination, Protocol, Reason};

use crate::guard::{Guard, denial};
use crate::maps::{self, ORIGINS};
use crate::report::report;

pub const FIN: u32 = 0x01;
pub const SYN: u32 = 0x02;
pub const RST: u32 = 0x04;
pub const ACK: u32 = 0x10;
pub const URG: u32 = 0x20;

const ETH_P_IP: u32 = 0x0800_u16.to_be() as u32;
const LOOPBACK_INDEX: u32 = 1;

pub struct Packet {
    skb: *mut __sk_buff,
    pub from: Destination,
    pub to: Destination,
    /// IPv4 options or an IPv6 extension header, either of which can reroute it.
    pub has_options: bool,
    /// Where the payload starts, and its length.
    pub payload: u32,
    pub length: u32,
    /// TCP: the flags, and the sequence number of the payload's first byte.
    pub flags: u32,
    pub sequence: u32,
    /// The TCP state of its socket, once [`Self::flow`] has found that.
    pub state: u32,
}

impl Packet {
    #[inline(always)]
    pub fn new(skb: *mut __sk_buff) -> Self {
        let (from, to) = Default::default();
        Self { skb, from, to, has_options: false, payload: 0, length: 0, flags: 0, sequence: 0, state: 0 }
    }

    #[inline(always)]
    fn buffer(&self) -> &__sk_buff {
        // SAFETY: the context is valid while the program runs.
        unsafe { &*self.skb }
    }

    #[inline(always)]
    pub fn context(&self) -> *mut c_void {
        self.skb.cast()
    }

    /// It may be a request or be in TIME-WAIT, and then it has no flow.
    #[inline(always)]
    pub fn socket(&self) -> Option<*mut bpf_sock> {
        // SAFETY: the field is null or a socket.
        let socket = unsafe { self.buffer().__bindgen_anon_2.sk };
        (!socket.is_null()).then_some(socket)
    }

    #[inline(always)]
    pub fn flow(&mut self) -> Option<&'static mut Flow> {
        let socket = self.socket()?;
        // SAFETY: the verifier proves that it is a socket.
        self.state = unsafe { (*socket).state };
        maps::flow(socket, false)
    }

    #[inline(always)]
    pub fn is_on_loopback(&self) -> bool {
        self.buffer().ifindex == LOOPBACK_INDEX
    }

    #[inline(always)]
    pub fn tag(&self) -> u32 {
        self.buffer().priority
    }

    #[inline(always)]
    pub fn set_tag(&self, tag: u32) {
        // SAFETY: packet hooks may write this field.
        unsafe { (*self.skb).priority = tag };
    }

    #[inline(always)]
    pub fn load<T: Pod>(&self, offset: u32, into: &mut T) -> bool {
        load(self.skb, offset, into)
    }

    /// A header, which the kernel has made contiguous before either hook runs.
    #[inline(always)]
    fn header<T: Pod>(&self, offset: u32) -> Option<&T> {
        let start = self.buffer().data as usize + offset as usize;
        // SAFETY: it lies within the packet, and any bytes are a `T`.
        (start + size_of::<T>() <= self.buffer().data_end as usize).then(|| unsafe { &*(start as *const T) })
    }

    /// Reads the headers. False for anything but TCP and UDP directly inside IP.
    #[inline(always)]
    pub fn parse(&mut self) -> bool {
        let (protocol, offset);
        if self.buffer().protocol == ETH_P_IP {
            let Some(header) = self.header::<[u32; 5]>(0) else { return false };
            offset = u32::from(header[0].to_ne_bytes()[0] & 15) * 4;
            protocol = header[2].to_ne_bytes()[1];
            (self.from.address, self.to.address) = (Address::v4(header[3]), Address::v4(header[4]));
            self.has_options = offset != 20;
        } else {
            let Some(&[_, lengths, a, b, c, d, e, f, g, h, after]) = self.header::<[u32; 11]>(0) else {
                return false;
            };
            (self.from.address, self.to.address) = (Address([a, b, c, d]), Address([e, f, g, h]));
            // The kernel gives a segment over 64 KiB no length, and a hop-by-hop header that has it.
            (protocol, offset) = match lengths.to_ne_bytes() {
                [0, 0, 0, _] => (after.to_ne_bytes()[0], 48),
                [_, _, next, _] => (next, 40),
            };
        }

        let (ports, size);
        if protocol == Protocol::Tcp as u8 {
            let Some(&header) = self.header::<[u32; 4]>(offset) else { return false };
            let [words, flags, ..] = header[3].to_ne_bytes();
            self.flags = flags.into();
            self.sequence = u32::from_be(header[1]).wrapping_add((self.flags & SYN) / SYN);
            (ports, size) = (header[0], u32::from(words >> 4) * 4);
        } else if protocol == Protocol::Udp as u8 {
            let Some(&header) = self.header::<u32>(offset) else { return false };
            (ports, size) = (header, 8);
        } else {
            return false;
        }
        let [from, to]: [u16; 2] = bytemuck::cast(ports);
        (self.from.port, self.to.port) = (u16::from_be(from), u16::from_be(to));
        (self.from.protocol, self.to.protocol) = (protocol.into(), protocol.into());
        self.payload = offset + size;
        self.length = self.buffer().len.saturating_sub(self.payload);
        true
    }

    /// Whether it is a TCP segment that carries nothing, on a connection that was allowed. These
    /// still pass after the job has ended, so that peers see its connections close.
    #[inline(always)]
    pub fn only_closes(&self, flow: &Flow) -> bool {
        let open = flow.stage.is_outside() && self.to.protocol == Protocol::Tcp as u16;
        open && self.length == 0 && self.flags & SYN == 0
    }

    /// Tells evalguard's socket number `service` who sent this, and where they meant it to go.
    #[inline(never)]
    pub fn note_origin(&self, flow: &Flow, service: u64) {
        let key = OriginKey { service, from: self.from, padding: 0 };
        ORIGINS.put(&key, &Origin { to: flow.disguise, process: flow.process });
    }
}

#[inline(always)]
pub fn load<T: Pod>(skb: *mut __sk_buff, offset: u32, into: &mut T) -> bool {
    let into = core::ptr::from_mut(into).cast();
    // SAFETY: the buffer has the stated size, and any bytes are a `T`.
    unsafe { helpers::bpf_skb_load_bytes(skb.cast(), offset, into, size_of::<T>() as u32) == 0 }
}

/// Refuses a packet with IP options, an extension header or another protocol.
#[inline(always)]
pub fn refuse_unusual(guard: &Guard, flow: &mut Flow) {
    let what = denial(Reason::Protocol);
    if flow.key.grant.to.protocol == Protocol::Udp as u16 {
        report(flow, what, &flow.key.grant.to);
    } else if flow.stage != Stage::DOOMED {
        crate::tcp::doom(guard, flow, what);
    }
}
