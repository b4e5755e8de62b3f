//! What the kernel tells user space.
//!
//! An attempt goes through the ring the first time, and claims a fold: a word in the job's state
//! that holds its fingerprint and a count. Repeats only add to the count, so a flood of them loses
//! nothing and wakes nobody.

use bytemuck::{Pod, Zeroable};

use crate::hello::Name;
use crate::maps::Process;
use crate::verdict::Destination;

pub const FOLDS: usize = 128;

/// A fold's word: the fingerprint above, the count below.
pub const FOLD_COUNT: u64 = 0xffff_ffff;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Event {
    pub serial: u64,
    /// The host or range that an allowed attempt went to.
    pub meter: u64,
    /// For a refused socket, `protocol` is its protocol and `port` its type.
    pub to: Destination,
    pub process: Process,
    pub what: What,
    /// The high half of the fold's word, in `FOLDED`.
    pub fingerprint: u32,
}

/// A [`Kind`], and the [`crate::Route`] or [`crate::Reason`] that goes with it, in one register.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct What(pub u32);

#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// No attempt: the job's state needs a look.
    Wake,
    /// With a route.
    Allow,
    /// With a reason.
    Deny,
    /// A hello was refused, with a reason. It comes as a [`NamedEvent`].
    DenyHello,
    /// A kind of socket was refused.
    DenySocket,
    /// No attempt: a program asked for MPTCP, and was told that there is none.
    NoMultipath,
    /// No attempt: nothing listens on that loopback port, so the job got the usual error.
    Vacant,
    /// A connection from outside. `to` has the peer's address and the job's port.
    AllowInbound,
    /// As `AllowInbound`, with a reason. It is not the job's doing, and costs it nothing.
    DenyInbound,
}

impl Kind {
    pub const ALL: [Self; 9] = [
        Self::Wake,
        Self::Allow,
        Self::Deny,
        Self::DenyHello,
        Self::DenySocket,
        Self::NoMultipath,
        Self::Vacant,
        Self::AllowInbound,
        Self::DenyInbound,
    ];

    #[inline(always)]
    pub const fn with(self, code: u8) -> What {
        What((self as u32) << 8 | code as u32)
    }
}

impl What {
    #[inline(always)]
    pub const fn is(self, kind: Kind) -> bool {
        self.0 >> 8 == kind as u32
    }

    pub const fn code(self) -> u8 {
        self.0 as u8
    }

    /// Whether the log must account for it.
    #[inline(always)]
    pub const fn is_attempt(self) -> bool {
        !self.is(Kind::Wake) && !self.is(Kind::NoMultipath) && !self.is(Kind::Vacant)
    }

    /// Whether it counts against `denials`.
    #[inline(always)]
    pub const fn is_denial(self) -> bool {
        self.is(Kind::Deny) || self.is(Kind::DenyHello) || self.is(Kind::DenySocket)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct NamedEvent {
    pub event: Event,
    pub name: Name,
}

impl Event {
    /// A hash of all that tells two events of one job apart.
    #[inline(always)]
    pub fn hash(&self, seed: u64) -> u64 {
        let [a, b, c, d] = self.process.command;
        let hash = mix(mix(hash_destination(&self.to, seed), a, b), c, d);
        mix(mix(hash ^ self.meter, self.what.0, self.process.pid), (seed >> 32) as u32, seed as u32)
    }
}

#[inline(always)]
pub fn hash_destination(to: &Destination, seed: u64) -> u64 {
    let [a, b, c, d] = to.address.0;
    mix(mix(mix(seed, a, b), c, d), to.port.into(), to.protocol.into())
}

#[inline(always)]
fn mix(hash: u64, high: u32, low: u32) -> u64 {
    let product = (hash ^ (u64::from(high) << 32 | u64::from(low))).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let product = (product ^ product >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    product ^ product >> 29
}
