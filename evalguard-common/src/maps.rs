//! The keys and values of the maps. In each of them, zero means deny.

use bytemuck::{Pod, Zeroable};

use crate::address::Address;
use crate::budget::Ledger;
use crate::counter::Counter;
use crate::event::FOLDS;
use crate::hello::Name;
use crate::verdict::{Destination, Protocol};

/// Changes with the layout or meaning of any map. An agent takes up only maps of its own version.
pub const ABI: u32 = 1;

/// `SEATS`: what a guarded cgroup belongs to. Its descendants see the same value.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Seat {
    /// The job's serial number, which no other job ever has.
    pub serial: u64,
    /// The job's index in `JOBS`.
    pub slot: u64,
    /// The loopback ports of evalguard's own sockets in the seat's network namespace.
    pub ports: Ports,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Ports {
    pub tcp4: u16,
    pub udp4: u16,
    pub tcp6: u16,
    pub udp6: u16,
}

impl Ports {
    /// Where traffic for `to` goes when it is redirected.
    #[inline(always)]
    pub fn service(&self, to: &Destination) -> Destination {
        let Self { tcp4, udp4, tcp6, udp6 } = *self;
        let tcp = to.protocol == Protocol::Tcp as u16;
        let (address, port) = match to.address.is_v4() {
            true => (Address::LOOPBACK_V4, if tcp { tcp4 } else { udp4 }),
            false => (Address::LOOPBACK_V6, if tcp { tcp6 } else { udp6 }),
        };
        Destination { address, port, protocol: to.protocol }
    }
}

/// `JOBS`: one job's live state, which user space maps into memory.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct JobState {
    /// Zero while the slot is free.
    pub serial: Counter,
    /// The [`Table`] in force. Storing another swaps the policy.
    pub table: Counter,
    /// One more than the run's index in `RUNS`, or zero.
    pub run: Counter,
    /// Keeps the job from choosing events that fold together.
    pub seed: Counter,
    pub ledger: Ledger,
    /// Every attempt, whether or not it reached the log.
    pub attempts: Counter,
    /// Attempts that could not be queued, and that the log has yet to count.
    pub lost: Counter,
    /// Those that it has counted.
    pub lost_logged: Counter,
    /// The job's events in the ring.
    pub queued: Counter,
    /// Connections whose packets are being dropped, and that user space has yet to destroy.
    pub doomed: Counter,
    pub folds: [Counter; FOLDS],
}

/// `RUNS`: the budget that a run's jobs share.
#[repr(C)]
#[derive(Debug, Zeroable)]
pub struct RunState {
    /// Zero while the slot is free.
    pub serial: Counter,
    pub ledger: Ledger,
}

/// Names one job's entries under one policy. Its low bits say how open the web is.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Table(pub u32);

impl Table {
    /// What is true for every job. No job has this table.
    pub const NODE: Self = Self(0);
    const WEB_PORTS: u32 = 1;
    const ALL_PORTS: u32 = 2;

    pub const fn new(number: u32, web_ports: bool, all_ports: bool) -> Self {
        Self(number << 2 | (web_ports as u32 * Self::WEB_PORTS) | (all_ports as u32 * Self::ALL_PORTS))
    }

    pub const fn number(self) -> u32 {
        self.0 >> 2
    }

    #[inline(always)]
    pub const fn opens_web(self, port: u16) -> bool {
        self.0 & Self::ALL_PORTS != 0 || (self.0 & Self::WEB_PORTS != 0 && matches!(port, 80 | 443))
    }
}

/// The key of `GRANTS`: a destination that a listed host resolved to. Port 0 only says that the
/// address has some grant.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct GrantKey {
    pub table: Table,
    pub to: Destination,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Grant {
    /// Names the host or range in events, and in `METERS`.
    pub meter: u64,
    /// A [`crate::Route`].
    pub route: u64,
}

/// The key of `NAMES`: a host that resolved to this destination. The value is its meter if a hello
/// may carry the name, and zero if the host has another check.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct NameKey {
    pub grant: GrantKey,
    pub name: Name,
}

/// What an entry of `RANGES` says about its addresses.
#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// `[network] public`.
    Public = 1,
    /// The node holds it. These entries are in [`Table::NODE`].
    Local,
    /// The job's network namespace holds it.
    Here,
    /// One of the job's own containers holds it.
    Sibling,
    /// The port accepts connections from outside.
    Listen,
    /// A `[[range]]`, whose value is its meter. Port 0 only says that there is one.
    Tcp = Protocol::Tcp as u16,
    Udp = Protocol::Udp as u16,
}

/// The key of `RANGES`, a longest-prefix trie.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct RangeKey {
    bits: u32,
    table: Table,
    span: u16,
    port: u16,
    address: Address,
}

impl RangeKey {
    /// `prefix` counts from the start of the 128-bit address.
    #[inline(always)]
    pub const fn new(table: Table, span: Span, port: u16, address: Address, prefix: u8) -> Self {
        Self { bits: 64 + prefix as u32, table, span: span as u16, port, address }
    }

    pub const fn is(&self, span: Span) -> bool {
        self.span == span as u16
    }

    pub const fn table(&self) -> Table {
        self.table
    }
}

/// The key of `METERS` (a meter) and of `FOLDED` (a fold's index).
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct JobKey {
    pub serial: u64,
    pub item: u64,
}

/// `METERS`: the bytes that one host or range exchanged on the kernel path.
#[repr(C)]
#[derive(Debug, Default, Zeroable)]
pub struct Meter {
    pub sent: Counter,
    pub received: Counter,
}

/// The key of `ORIGINS`: a job's socket, as evalguard's own socket sees it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct OriginKey {
    /// The [`crate::flow::Flow::meter`] of evalguard's socket: a number that no other has.
    pub service: u64,
    pub from: Destination,
    pub padding: u32,
}

/// `ORIGINS`: who sent something that was redirected, and where they meant it to go.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Origin {
    pub to: Destination,
    pub process: Process,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Process {
    /// In the initial PID namespace.
    pub pid: u32,
    /// The thread's name, padded with zeros.
    pub command: [u32; 4],
}

/// The `skb->priority` of packets between a job's own sockets. Priorities above 6 take CAP_NET_RAW
/// or CAP_NET_ADMIN over the network namespace, so no ordinary user can forge one. Loopback keeps them.
#[inline(always)]
pub const fn own_packet_tag(serial: u64) -> u32 {
    serial as u32 | 1 << 31
}

/// The `skb->priority` of a job's look-ups. The responder's socket hears nothing else.
pub const LOOKUP_TAG: u32 = 0x6576_6764;

/// A socket option that does not exist. Asked of a socket in a probed cgroup, it fails with
/// [`PROBE_ANSWER`] (EREMOTE).
pub const PROBE_OPTION: i32 = 0x6576_6764;
pub const PROBE_ANSWER: i32 = 66;

/// Reads the maps: with helpers in the kernel, with system calls in user space.
pub trait Lookup {
    fn grant(&self, key: &GrantKey) -> Option<Grant>;
    fn range(&self, key: &RangeKey) -> Option<u64>;
    fn name(&self, key: &NameKey) -> Option<u64>;
}

/// One job's rules, as its entries in the maps state them.
pub struct MapRules<L> {
    pub maps: L,
    pub table: Table,
    /// The meter of the destination last found open.
    pub meter: u64,
}

impl<L: Lookup> MapRules<L> {
    #[inline(always)]
    pub fn new(maps: L, table: Table) -> Self {
        Self { maps, table, meter: 0 }
    }

    /// Not inlined: each copy's key would take its own part of a program's 512 bytes of stack.
    #[inline(never)]
    pub fn spans(&self, span: Span, address: &Address) -> bool {
        self.maps.range(&RangeKey::new(self.table, span, 0, *address, 128)).is_some()
    }

    #[inline(always)]
    pub fn listens(&self, port: u16) -> bool {
        self.maps.range(&RangeKey::new(self.table, Span::Listen, port, Address([0; 4]), 128)).is_some()
    }

    #[inline(always)]
    fn find(&self, to: &Destination) -> Option<Grant> {
        self.maps.grant(&GrantKey { table: self.table, to: *to }).or_else(|| {
            let key = RangeKey {
                bits: 192,
                table: self.table,
                span: to.protocol,
                port: to.port,
                address: to.address,
            };
            Some(Grant { meter: self.maps.range(&key)?, route: crate::Route::Address as u64 })
        })
    }
}

impl<L: Lookup> crate::verdict::Rules for MapRules<L> {
    #[inline(always)]
    fn opened(&mut self, to: &Destination) -> Option<crate::Route> {
        let grant = self.find(to).filter(|_| to.port != 0)?;
        self.meter = grant.meter;
        crate::Route::from_code(grant.route as u8)
    }

    #[inline(always)]
    fn knows(&mut self, to: &Destination) -> bool {
        self.find(to).is_some()
    }

    #[inline(always)]
    fn declared_public(&mut self, address: &Address) -> bool {
        self.spans(Span::Public, address)
    }

    #[inline(always)]
    fn is_local(&mut self, address: &Address) -> bool {
        let on_node = self.maps.range(&RangeKey::new(Table::NODE, Span::Local, 0, *address, 128));
        on_node.is_some() || self.spans(Span::Here, address)
    }

    #[inline(always)]
    fn open_web(&mut self, port: u16) -> bool {
        self.table.opens_web(port)
    }
}
