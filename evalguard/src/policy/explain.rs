//! What a policy does with one URL, host or address, and why. Nothing is looked up.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use evalguard_common::verdict::{DNS_PORT, Rules, decide};
use evalguard_common::{Address, Class, Destination, Protocol, Reason, Route, Verdict};

use super::target::METADATA_NAMES;
use super::{Check, CredentialMode, CredentialPlace, Host, HostName, Policy, Range, request};
use crate::text::Inert;

/// What to explain. Whatever it leaves out is taken to be something that the policy allows.
#[derive(Clone, Debug)]
pub struct Target {
    typed: String,
    place: Place,
    port: Option<u16>,
    /// As typed, so that it is judged as the gateway would get it.
    path: Option<String>,
    pub method: Option<String>,
    pub protocol: Protocol,
}

#[derive(Clone, Debug)]
enum Place {
    Name(HostName),
    Address(IpAddr),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "not a URL, host or address; try https://maps.example.net/v1/, maps.example.net:443 or 10.0.7.4:5432"
)]
pub struct NotATarget;

impl FromStr for Target {
    type Err = NotATarget;

    fn from_str(typed: &str) -> Result<Self, NotATarget> {
        let typed = typed.trim();
        if typed.parse::<ipnet::IpNet>().is_ok_and(|range| range.prefix_len() < range.max_prefix_len()) {
            return Err(NotATarget);
        }
        let (scheme, authority, tail) = super::target::split_url(typed);
        let path = tail.split(['?', '#']).next().filter(|path| !path.is_empty());
        let (usual_port, path, protocol) = match scheme.to_ascii_lowercase().as_str() {
            "" => (None, path, Protocol::Tcp),
            "https" | "wss" => (Some(443), path.or(Some("/")), Protocol::Tcp),
            "http" | "ws" => (Some(80), path.or(Some("/")), Protocol::Tcp),
            "ssh" => (Some(22), None, Protocol::Tcp),
            "udp" => (None, None, Protocol::Udp),
            _ if authority.contains(':') => (None, None, Protocol::Tcp),
            _ => return Err(NotATarget),
        };
        // Clients disagree on the host of `a.example\@b.example`.
        let authority =
            authority.rsplit('@').next().filter(|_| !authority.contains('\\')).ok_or(NotATarget)?;
        let (host, port) = super::target::split_port(authority).map_err(|_| NotATarget)?;
        // The URL parser also reads 0x7f.1 and 2130706433 as the addresses that clients take them for.
        let place = match host.parse().map(url::Host::Ipv6).or_else(|_| url::Host::parse(host)) {
            Ok(url::Host::Domain(name)) => Place::Name(name.parse().map_err(|_| NotATarget)?),
            Ok(url::Host::Ipv4(address)) => Place::Address(address.into()),
            Ok(url::Host::Ipv6(address)) => Place::Address(address.to_canonical()),
            Err(_) => return Err(NotATarget),
        };
        let (typed, path) = (typed.to_owned(), path.map(str::to_owned));
        Ok(Self { typed, place, port: port.or(usual_port), path, method: None, protocol })
    }
}

/// A verdict, and the facts behind it. Displays as a short table.
#[derive(Debug)]
pub struct Explanation {
    pub verdict: Result<Route, Reason>,
    subject: String,
    facts: Vec<(&'static str, String)>,
}

impl Explanation {
    fn fact(&mut self, label: &'static str, text: impl Into<String>) {
        self.facts.push((label, text.into()));
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, label, text) = match self.verdict {
            Ok(Route::Address) => ("allowed", "route", "kernel alone"),
            Ok(Route::Name) => ("allowed", "route", "kernel alone, which reads the TLS server name"),
            Ok(Route::Gateway) => ("allowed", "route", "kernel, then the gateway"),
            Err(reason) => ("denied", "reason", reason.as_str()),
        };
        write!(f, "{word}: {}\n  {label:<11}{text}", Inert(&self.subject))?;
        self.facts.iter().try_for_each(|(label, text)| write!(f, "\n  {label:<11}{}", Inert(text)))
    }
}

impl Policy {
    pub fn explain(&self, target: &Target) -> Explanation {
        let listed: BTreeSet<u16> = match &target.place {
            Place::Name(name) => self.entries(name).iter().flat_map(|entry| &entry.ports).copied().collect(),
            Place::Address(address) => {
                let localhost = self.entries(&localhost()).iter().filter(|_| address.is_loopback());
                let ranges = self.ranges_over(*address, target.protocol).map(|range| &range.ports);
                ranges.chain(localhost.map(|entry| &entry.ports)).flatten().copied().collect()
            }
        };
        let on_port = |port| {
            let subject = target.method.iter().chain([&target.typed]).cloned().collect::<Vec<_>>().join(" ");
            let mut found = Explanation { verdict: Err(Reason::Host), subject, facts: Vec::new() };
            found.fact("port", format!("{port}/{}", protocol_name(target.protocol)));
            found.verdict = match &target.place {
                Place::Name(name) => self.explain_host(name, port, target, &mut found),
                Place::Address(address) => self.explain_address(*address, port, target.protocol, &mut found),
            };
            found
        };
        let usual = on_port(target.port.unwrap_or(443));
        if usual.verdict.is_ok() || target.port.is_some() {
            return usual;
        }
        let mut others = listed.iter().map(|port| on_port(*port));
        others.find(|found| found.verdict.is_ok() || usual.verdict == Err(Reason::Port)).unwrap_or(usual)
    }

    fn explain_host(
        &self,
        name: &HostName,
        port: u16,
        target: &Target,
        found: &mut Explanation,
    ) -> Result<Route, Reason> {
        if METADATA_NAMES.contains(&name.as_str()) {
            found.fact("cause", "no policy can open a cloud's metadata service");
            return Err(Reason::Metadata);
        }
        if name.as_str() == "localhost" && self.entries(name).is_empty() {
            found.fact("fix", format!("allow = [\"localhost:{port}\"]"));
            return Err(Reason::Loopback);
        }
        if port == DNS_PORT {
            return Err(resolver(found));
        }
        let entries = self.entries(name);
        let route = self.route_for(name, port).inspect_err(|_| {
            let item = if matches!(port, 80 | 443) { name.to_string() } else { format!("{name}:{port}") };
            entries.iter().for_each(|entry| found.fact("rule", describe(name, entry)));
            found.fact("fix", format!("allow = [\"{item}\"]"));
        })?;
        if target.protocol == Protocol::Udp {
            found.fact("cause", "hosts are reached over TCP; only a [[range]] opens UDP");
            return Err(Reason::Protocol);
        }
        let check = self.check_for(name, port)?;
        found.fact("check", check.as_str());
        let on_port: Vec<_> = entries.iter().filter(|entry| entry.ports.contains(&port)).collect();
        let matching = match (self.matching(name, port, target, &on_port), &target.path) {
            (Ok(matching), _) => matching,
            (Err(reason), path) => {
                if reason == Reason::Path && path.as_deref().is_some_and(request::is_ambiguous) {
                    found.fact("cause", "servers disagree on what this path means, so it matches no rule");
                }
                on_port.iter().for_each(|entry| found.fact("rule", describe(name, entry)));
                return Err(reason);
            }
        };
        if on_port.is_empty() {
            found.fact("rule", "open_web");
        }
        matching.iter().for_each(|entry| found.fact("rule", describe(name, entry)));
        let credentials = self.credentials.iter().filter(|credential| credential.hosts.contains(name));
        for credential in credentials.filter(|_| check == Check::Request && port != 80) {
            let place = match &credential.place {
                CredentialPlace::Header(header) => format!("header {header}"),
                CredentialPlace::Parameter(parameter) => format!("parameter {parameter}"),
            };
            found.fact("credential", format!("the token in {} is swapped in {place}", credential.env));
        }
        if name.as_str() != "localhost" {
            let private: BTreeSet<_> = entries.iter().flat_map(|entry| &entry.private).collect();
            let or_private: String = private.iter().map(|range| format!(" or into {range}")).collect();
            found.fact("provided", format!("the name resolves to a public address{or_private}"));
        }
        Ok(route)
    }

    /// The entries that admit the target, with some method if it names none, and likewise some path.
    fn matching<'a>(
        &'a self,
        name: &HostName,
        port: u16,
        target: &Target,
        on_port: &[&'a Host],
    ) -> Result<Vec<&'a Host>, Reason> {
        if on_port.is_empty() {
            return Ok(Vec::new());
        }
        if let (Some(method), Some(path)) = (&target.method, &target.path) {
            return self.judge_request(name, port, method, path).map(|entry| vec![entry]);
        }
        let fits = |entry: &&Host| {
            target.method.as_ref().is_none_or(|method| entry.admits_method(method))
                && target.path.as_ref().is_none_or(|path| entry.admits_path(path))
        };
        let matching: Vec<_> = on_port.iter().copied().filter(fits).collect();
        match (matching.is_empty(), &target.method) {
            (false, _) => Ok(matching),
            (true, Some(_)) => Err(Reason::Method),
            (true, None) => Err(Reason::Path),
        }
    }

    fn explain_address(
        &self,
        address: IpAddr,
        port: u16,
        protocol: Protocol,
        found: &mut Explanation,
    ) -> Result<Route, Reason> {
        let to = Destination::new(Address::from(address).routed(), port, protocol);
        let address = IpAddr::from(to.address);
        let reason = match decide(&mut BeforeLookUps(self), &to) {
            Verdict::Resolver => return Err(resolver(found)),
            Verdict::Deny(reason) => reason,
            Verdict::Allow(route) => {
                let range = self.ranges_over(address, protocol).find(|range| range.ports.contains(&port));
                let (check, rule) = match range {
                    Some(range) => {
                        (Check::Address, format!("[[range]] {}, ports {}", range.cidr, list(&range.ports)))
                    }
                    None if address.is_loopback() => {
                        (self.check_for(&localhost(), port)?, format!("localhost:{port}"))
                    }
                    None => (self.check.unwrap_or_default(), "open_web".to_owned()),
                };
                found.fact("check", check.as_str());
                found.fact("rule", rule);
                return Ok(route);
            }
        };
        if reason == Reason::Metadata {
            found.fact("cause", "no policy can open a cloud's metadata service");
            return Err(reason);
        }
        let covers = |entry: &Host| entry.private.iter().any(|range| range.contains(&address));
        if let Some((name, _)) = self.hosts.iter().find(|(_, entries)| entries.iter().any(covers)) {
            found.fact("unless", format!("{name} resolves to it, and is reached on one of its ports"));
        } else if to.address.class() == Class::Loopback {
            found.fact("unless", "the job itself listens there");
        } else if reason == Reason::Address {
            found.fact("unless", "an allowed host resolves to it, and is reached on one of its ports");
        }
        let protocol = protocol_name(protocol);
        found.fact(
            "fix",
            format!("a [[range]] with cidr = \"{address}\", ports = [{port}], protocol = \"{protocol}\""),
        );
        Err(reason)
    }

    fn ranges_over(&self, address: IpAddr, protocol: Protocol) -> impl Iterator<Item = &Range> {
        self.ranges.iter().filter(move |range| range.protocol == protocol && range.cidr.contains(&address))
    }
}

/// What the kernel's maps hold for a policy before any name has been looked up.
struct BeforeLookUps<'a>(&'a Policy);

impl BeforeLookUps<'_> {
    fn ranges(&self, to: &Destination) -> impl Iterator<Item = &Range> {
        let protocol = if to.protocol == Protocol::Udp as u16 { Protocol::Udp } else { Protocol::Tcp };
        self.0.ranges_over(to.address.into(), protocol)
    }
}

impl Rules for BeforeLookUps<'_> {
    fn opened(&mut self, to: &Destination) -> Option<Route> {
        let is_localhost = [Address::LOOPBACK_V4, Address::LOOPBACK_V6].contains(&to.address)
            && to.protocol == Protocol::Tcp as u16
            && self.0.entries(&localhost()).iter().any(|entry| entry.ports.contains(&to.port));
        if is_localhost {
            return self.0.route_for(&localhost(), to.port).ok();
        }
        self.ranges(to).any(|range| range.ports.contains(&to.port)).then_some(Route::Address)
    }

    fn knows(&mut self, to: &Destination) -> bool {
        self.ranges(to).next().is_some()
    }

    fn declared_public(&mut self, address: &Address) -> bool {
        self.0.network.public.iter().any(|range| range.contains(&IpAddr::from(*address)))
    }

    /// The policy may be meant for another node.
    fn is_local(&mut self, _: &Address) -> bool {
        false
    }

    fn open_web(&mut self, port: u16) -> bool {
        self.0.opens_web(port)
    }
}

fn localhost() -> HostName {
    "localhost".parse().expect("a valid name")
}

fn resolver(found: &mut Explanation) -> Reason {
    found.fact("cause", "evalguard itself answers on port 53 of every address, for listed hosts only");
    Reason::Port
}

fn protocol_name(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
    }
}

fn list(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

fn describe(name: &HostName, entry: &Host) -> String {
    let parts = [
        Some(format!("{name}, ports {}", list(&entry.ports))),
        (!entry.methods.is_empty()).then(|| format!("methods {}", list(&entry.methods))),
        (!entry.paths.is_empty()).then(|| format!("paths {}", list(&entry.paths))),
        (entry.credentials == CredentialMode::Any).then(|| "any credential".to_owned()),
        entry.refuse_hosted_tools.then(|| "no hosted tools".to_owned()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
