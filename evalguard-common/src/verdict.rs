//! The decision on a destination, the same in the kernel and in `policy explain`.

use bytemuck::{Pod, Zeroable};

use crate::address::{Address, Class};

pub const DNS_PORT: u16 = 53;

/// A transport that a policy can open, by its IP protocol number.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "lowercase"))]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
}

/// Where a socket wants to go.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Destination {
    pub address: Address,
    pub port: u16,
    /// An IP protocol number.
    pub protocol: u16,
}

impl Destination {
    pub const fn new(address: Address, port: u16, protocol: Protocol) -> Self {
        Self { address, port, protocol: protocol as u16 }
    }
}

/// The way that an allowed connection takes, from the laxest to the strictest.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Route {
    /// Straight out.
    Address = 1,
    /// Straight out, once the ClientHello has named an allowed host.
    Name = 2,
    /// To the gateway.
    Gateway = 3,
}

impl Route {
    /// Zero, and anything unknown, is no route.
    pub const fn from_code(code: u8) -> Option<Self> {
        match code {
            1 => Some(Self::Address),
            2 => Some(Self::Name),
            3 => Some(Self::Gateway),
            _ => None,
        }
    }
}

/// Why something was refused. The log spells these in kebab case.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "kebab-case"))]
pub enum Reason {
    Host = 1,
    Address,
    Port,
    Protocol,
    LinkLocal,
    Metadata,
    Private,
    Loopback,
    NameMismatch,
    Method,
    Path,
    Credential,
    Budget,
}

impl Reason {
    pub const ALL: [Self; 13] = [
        Self::Host,
        Self::Address,
        Self::Port,
        Self::Protocol,
        Self::LinkLocal,
        Self::Metadata,
        Self::Private,
        Self::Loopback,
        Self::NameMismatch,
        Self::Method,
        Self::Path,
        Self::Credential,
        Self::Budget,
    ];

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Address => "address",
            Self::Port => "port",
            Self::Protocol => "protocol",
            Self::LinkLocal => "link-local",
            Self::Metadata => "metadata",
            Self::Private => "private",
            Self::Loopback => "loopback",
            Self::NameMismatch => "name-mismatch",
            Self::Method => "method",
            Self::Path => "path",
            Self::Credential => "credential",
            Self::Budget => "budget",
        }
    }

    /// Why an address of this class is refused when nothing opens it.
    pub const fn for_class(class: Class) -> Self {
        match class {
            Class::Public => Self::Address,
            Class::Private => Self::Private,
            Class::Loopback => Self::Loopback,
            Class::LinkLocal => Self::LinkLocal,
            Class::Metadata => Self::Metadata,
        }
    }
}

impl core::fmt::Display for Reason {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.pad(self.as_str())
    }
}

#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allow(Route),
    /// Port 53 of any address: evalguard's responder answers, and the address is never reached.
    Resolver,
    Deny(Reason),
}

/// What a job's policy has opened. The kernel answers from maps, user space from the policy.
pub trait Rules {
    /// The route for a destination that a host's look-up granted or a `[[range]]` covers.
    fn opened(&mut self, to: &Destination) -> Option<Route>;
    /// Whether the address is open on some port, for this protocol. `to.port` is always 0.
    fn knows(&mut self, to: &Destination) -> bool;
    /// Whether `[network] public` covers the address.
    fn declared_public(&mut self, address: &Address) -> bool;
    /// Whether the address is one of the node's or the job's own, other than loopback.
    fn is_local(&mut self, address: &Address) -> bool;
    /// Whether any public host may be reached on this port.
    fn open_web(&mut self, port: u16) -> bool;
}

/// The class of an address at this site.
#[inline(always)]
pub fn site_class(rules: &mut impl Rules, address: &Address) -> Class {
    at_site(rules, address, address.class())
}

#[inline(always)]
fn at_site(rules: &mut impl Rules, address: &Address, class: Class) -> Class {
    match class {
        Class::Public | Class::Private if rules.is_local(address) => Class::Private,
        Class::Private if rules.declared_public(address) => Class::Public,
        class => class,
    }
}

/// Decides on a destination that is not one of the job's own sockets.
#[inline(always)]
pub fn decide(rules: &mut impl Rules, to: &Destination) -> Verdict {
    if to.port == DNS_PORT {
        return Verdict::Resolver;
    }
    let class = to.address.class();
    if class == Class::Metadata {
        return Verdict::Deny(Reason::Metadata);
    }
    if let Some(route) = rules.opened(to) {
        return Verdict::Allow(route);
    }
    let class = at_site(rules, &to.address, class);
    let tcp = to.protocol == Protocol::Tcp as u16;
    if class == Class::Public && tcp && rules.open_web(to.port) {
        return Verdict::Allow(Route::Gateway);
    }
    let other = if tcp { Protocol::Udp } else { Protocol::Tcp };
    Verdict::Deny(if matches!(class, Class::Loopback | Class::LinkLocal) {
        Reason::for_class(class)
    } else if rules.knows(&Destination { port: 0, ..*to }) {
        Reason::Port
    } else if (class == Class::Public && !tcp) || rules.knows(&Destination::new(to.address, 0, other)) {
        Reason::Protocol
    } else {
        Reason::for_class(class)
    })
}
