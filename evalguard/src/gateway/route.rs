//! Which host a connection or a request is for, and how the policy has that host checked.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use evalguard_common::Reason;

use super::{Client, Terms};
use crate::policy::{Check, HostName};
use crate::secrets::Refusal;

pub fn refusal(reason: Reason, detail: impl Into<String>) -> Refusal {
    Refusal { reason, detail: detail.into() }
}

/// A host, as TLS or HTTP names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Site {
    Name(HostName),
    Address(IpAddr),
}

impl Site {
    /// Reads the host of a URL: a name, an IPv4 address, or an IPv6 address in brackets.
    pub fn parse(host: &str) -> Option<Self> {
        if let Some(bracketed) = host.strip_prefix('[') {
            return Some(Self::Address(
                IpAddr::V6(bracketed.strip_suffix(']')?.parse().ok()?).to_canonical(),
            ));
        }
        host.parse().map(Self::Name).or_else(|_| host.parse().map(|v4| Self::Address(IpAddr::V4(v4)))).ok()
    }

    pub fn name(&self) -> Option<&HostName> {
        match self {
            Self::Name(name) => Some(name),
            Self::Address(_) => None,
        }
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// What a connection knows of where its requests may go.
pub trait Router {
    /// The address that the job connected to.
    fn address(&self) -> IpAddr;
    /// The site that the gateway answers as, if it ends the job's TLS.
    fn tls_site(&self) -> Option<&Site>;
    /// The last route taken, if the terms have not changed since.
    fn last_route(&self) -> Option<Rc<Route>>;
    fn route_to(&self, site: Site) -> Result<Rc<Route>, Refusal>;
}

/// A site and port that `terms` admit.
pub struct Route {
    pub terms: Arc<Terms>,
    pub site: Site,
    /// Where the job connected to.
    pub destination: SocketAddr,
    pub check: Check,
    pub unlisted: bool,
    /// The site as a URL spells it.
    pub host: String,
    /// The host's name for the log, if it has one.
    pub logged: Option<String>,
}

impl Route {
    pub fn find(
        terms: &Arc<Terms>,
        client: &dyn Client,
        site: Site,
        destination: SocketAddr,
    ) -> Result<Self, Refusal> {
        let (policy, port) = (&terms.policy, destination.port());
        let (check, unlisted, name) = match &site {
            Site::Name(name) => {
                let check = policy.check_for(name, port).map_err(|reason| match reason {
                    // The kernel admitted the address, so it did that for another name.
                    Reason::Host => refusal(Reason::NameMismatch, "the policy does not list this host"),
                    _ => refusal(reason, "the policy does not list this port for this host"),
                })?;
                let listed = policy.entries(name).iter().any(|entry| entry.ports.contains(&port));
                (check, !listed, Some(name.clone()))
            }
            Site::Address(address) => {
                let open =
                    (*address == destination.ip()).then(|| client.open_by_address(destination)).flatten();
                let open = open.ok_or_else(|| refusal(Reason::NameMismatch, "no allowed host is named"))?;
                let check = if open.unlisted { policy.check.unwrap_or_default() } else { Check::Address };
                (check, open.unlisted, open.host)
            }
        };
        let host = match site {
            Site::Address(IpAddr::V6(address)) => format!("[{address}]"),
            _ => site.to_string(),
        };
        let logged = name.map(|name| terms.vault.redact(name.as_str()).into_owned());
        Ok(Self { terms: terms.clone(), site, destination, check, unlisted, host, logged })
    }

    /// The route for a protocol that is neither TLS nor HTTP, and so names no host.
    pub fn opaque(terms: &Arc<Terms>, client: &dyn Client, destination: SocketAddr) -> Result<Self, Refusal> {
        match Self::find(terms, client, Site::Address(destination.ip()), destination) {
            Ok(route) if route.check == Check::Address || terms.policy.observe => {
                Ok(Self { check: Check::Address, ..route })
            }
            _ => Err(refusal(
                Reason::Protocol,
                "neither TLS nor HTTP; other protocols need check = \"address\"",
            )),
        }
    }

    pub fn port(&self) -> u16 {
        self.destination.port()
    }

    /// Whether a request that the gateway can read is screened and charged, or only has its host
    /// checked.
    pub fn judges_requests(&self) -> bool {
        self.check == Check::Request || self.unlisted
    }
}
