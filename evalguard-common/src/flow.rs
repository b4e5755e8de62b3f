//! `FLOWS`: what is known about one socket. A socket without it sends and receives nothing.

use bytemuck::{Pod, Zeroable};

use crate::hello::Reader;
use crate::maps::{Lookup, MapRules, NameKey, Process, Span};
use crate::verdict::{Destination, Route, Rules};

/// What a socket is doing. Zero, and anything unknown, passes no packet.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Stage(u32);

impl Stage {
    /// Refused after it had connected. User space destroys it.
    pub const DOOMED: Self = Self(0);
    /// Made by the job: an unconnected TCP socket, or any UDP socket.
    pub const FRESH: Self = Self(1);
    /// evalguard's test of its own hooks: always refused, and never logged.
    pub const CANARY: Self = Self(2);
    /// evalguard's responder or gateway. It is outside the job's cgroup.
    pub const SERVICE: Self = Self(3);
    /// A listener, or a connection that it accepted and that has carried nothing yet.
    pub const LISTENER: Self = Self(4);
    /// To one of the job's own sockets in this network namespace.
    pub const OWN: Self = Self(5);
    /// To another of the job's containers.
    pub const SIBLING: Self = Self(6);
    /// Redirected to the responder.
    pub const LOOKUP: Self = Self(7);
    /// Redirected to the gateway.
    pub const GATEWAY: Self = Self(8);
    /// Straight out, under the `address` check.
    pub const DIRECT: Self = Self(9);
    /// Straight out, under the `name` check, while a ClientHello may still come.
    pub const HELLO: Self = Self(10);
    /// Straight out, past the `name` check.
    pub const NAMED: Self = Self(11);
    /// Accepted from outside.
    pub const INBOUND: Self = Self(12);

    /// Whether it leaves the job, so that budgets and policy apply to its packets.
    #[inline(always)]
    pub const fn is_outside(self) -> bool {
        self.0 >= Self::GATEWAY.0 && self.0 <= Self::INBOUND.0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Flow {
    /// The job that owns the socket.
    pub serial: u64,
    /// The host or range that its bytes are added to.
    pub meter: u64,
    /// UDP: hashes of the last destinations that were charged as connects.
    pub charged: [u32; 8],
    /// The table that it was judged under, where the job asked it to go, and the hello's name.
    /// An inbound connection has the peer's address and the job's port.
    pub key: NameKey,
    pub stage: Stage,
    pub process: Process,
    /// The last destination that was redirected, which the job still sees as its peer.
    pub disguise: Destination,
    /// The sequence numbers of the first bytes not yet counted, once `synced` is set.
    pub next_sent: u32,
    pub next_received: u32,
    pub synced: u32,
    /// Set until the server's first bytes have been seen.
    pub awaits_server: u32,
    /// Set while the log is owed a verdict on this connection.
    pub unreported: u32,
    /// UDP: it has had several destinations, so each packet is judged by its own header.
    pub roams: u32,
    pub reader: Reader,
}

impl Flow {
    /// Judges an open connection under a new table, and notes that it did.
    #[must_use]
    #[inline(always)]
    pub fn survives(&mut self, rules: &mut MapRules<impl Lookup>) -> bool {
        self.key.grant.table = rules.table;
        let to = &self.key.grant.to;
        if self.stage == Stage::INBOUND {
            return rules.listens(to.port);
        }
        let route = rules.opened(to);
        match self.stage {
            Stage::DIRECT => route == Some(Route::Address),
            // The gateway judges these itself, by what it saw inside.
            Stage::GATEWAY => route.is_some() || rules.open_web(to.port),
            _ if route == Some(Route::Address) => {
                self.stage = Stage::DIRECT;
                true
            }
            // The name is judged when the hello is complete.
            Stage::HELLO if !self.reader.has_hello() => route == Some(Route::Name),
            _ => rules.maps.name(&self.key).is_some(),
        }
    }
}

impl<L: Lookup> MapRules<L> {
    /// Whether a socket of this network namespace could hold the destination.
    #[inline(always)]
    pub fn is_here(&self, to: &Destination) -> bool {
        to.address.is_loopback() || self.spans(Span::Here, &to.address)
    }
}
