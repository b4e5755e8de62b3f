//! What a job may reach: its policy and its look-ups, as a table in the kernel.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use evalguard_common::maps::{JobKey, Meter, Span};
use evalguard_common::{Protocol, Reason, Route};

use super::{Job, SeatSpec};
use crate::kernel::{Entries, meter_of};
use crate::policy::{HostName, Policy};
use crate::record::Event;

/// The answer for a host that only the site's proxy can resolve (RFC 7600). It leads to the gateway.
pub const PLACEHOLDER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 0, 8));

/// How many of a host's addresses the gateway may try.
const FALLBACKS: usize = 8;

pub struct Access {
    pub policy: Arc<Policy>,
    pub entries: Entries,
    /// The host or range behind each meter that the job has had, under any policy.
    pub meters: HashMap<u64, String>,
    /// The last few addresses granted for each host.
    latest: HashMap<HostName, VecDeque<IpAddr>>,
    /// The addresses of the seats' network namespaces.
    here: Vec<IpAddr>,
    seats: Vec<Arc<SeatSpec>>,
}

impl Access {
    pub fn new(entries: Entries, policy: Arc<Policy>) -> Self {
        Self {
            policy,
            entries,
            meters: HashMap::new(),
            latest: HashMap::new(),
            here: Vec::new(),
            seats: Vec::new(),
        }
    }

    /// The hosts and ranges that the table has open.
    fn labels(&self) -> HashSet<String> {
        let hosts = self.entries.grants().map(|(host, ..)| host.to_string());
        hosts.chain(self.policy.ranges.iter().map(|range| range.cidr.to_string())).collect()
    }

    /// Learns the meters of a table that an earlier supervisor filled.
    pub fn name_meters(&mut self) {
        self.meters.extend(self.labels().into_iter().map(|label| (meter_of(&label), label)));
    }

    /// The addresses of the job's own containers that have this name.
    pub fn siblings(&self, name: &HostName) -> Option<Vec<IpAddr>> {
        let mut seats = self.seats.iter().filter(|seat| seat.names.contains(name)).peekable();
        seats.peek()?;
        Some(seats.flat_map(|seat| seat.addresses.iter().copied()).collect())
    }

    /// If `first` is granted for a host: it, and then the host's latest other addresses.
    pub fn granted(&self, host: &HostName, first: IpAddr) -> Vec<IpAddr> {
        if first == PLACEHOLDER || !self.entries.hosts_at(first).any(|(known, ..)| known == host) {
            return Vec::new();
        }
        let others = self
            .latest
            .get(host)
            .into_iter()
            .flatten()
            .rev()
            .filter(|&&other| other != first && other != PLACEHOLDER);
        [first].into_iter().chain(others.copied()).collect()
    }

    /// Whether the job has any business with this address.
    pub fn is_familiar(&self, address: IpAddr) -> bool {
        address.is_loopback()
            || self.here.contains(&address)
            || self.entries.hosts_at(address).next().is_some()
            || self.seats.iter().any(|seat| seat.addresses.contains(&address))
            || self.policy.ranges.iter().any(|range| range.cidr.contains(&address))
    }

    fn write_seats(&mut self) -> Result<()> {
        let anywhere = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
        let listen = self.seats.iter().flat_map(|seat| &seat.listen).chain(&self.policy.network.listen);
        self.entries.set_span(Span::Listen, listen.map(|&port| (port, anywhere)))?;
        let siblings = self.seats.iter().flat_map(|seat| &seat.addresses);
        self.entries.set_span(Span::Sibling, siblings.map(|&address| (0, address)))?;
        self.entries.set_span(Span::Here, self.here.iter().map(|&address| (0, address)))
    }
}

impl Job {
    /// Fills a new table for a policy, with the addresses that the job has for hosts that it still
    /// allows, and then puts it in force in one step.
    pub(super) fn swap_table(&self, policy: &Arc<Policy>) -> Result<()> {
        let mut access = self.access.lock();
        let mut next = Access {
            meters: access.meters.clone(),
            here: access.here.clone(),
            seats: access.seats.clone(),
            ..Access::new(self.supervisor.new_entries(policy), policy.clone())
        };
        if let Err(error) = self.fill(&mut next, &access.entries) {
            next.entries.clear();
            return Err(error);
        }
        self.kernel().table.set(next.entries.table.0.into());
        std::mem::replace(&mut *access, next).entries.clear();
        let open = access.labels();
        self.close_meters(&access, |label| !open.contains(label));
        Ok(())
    }

    /// Logs the bytes of the hosts and ranges that are `done`, and frees their meters.
    pub(super) fn close_meters(&self, access: &Access, done: impl Fn(&str) -> bool) {
        for (&item, host) in access.meters.iter().filter(|(_, label)| done(label)) {
            let meter =
                self.supervisor.maps.meters.take(&JobKey { serial: self.serial, item }).unwrap_or_default();
            let (sent, received) = (meter.sent.get(), meter.received.get());
            if sent | received != 0 {
                self.log.event(Event::Usage { host: host.clone(), sent, received });
            }
        }
    }

    fn fill(&self, next: &mut Access, before: &Entries) -> Result<()> {
        let policy = next.policy.clone();
        for &range in &policy.network.public {
            next.entries.add_span(Span::Public, 0, range, 1)?;
        }
        for range in &policy.ranges {
            let span = if range.protocol == Protocol::Tcp { Span::Tcp } else { Span::Udp };
            let meter = self.open_meter(next, &range.cidr.to_string());
            for &port in range.ports.iter().chain(&[0]) {
                next.entries.add_span(span, port, range.cidr, meter)?;
            }
        }
        next.write_seats()?;
        let known: BTreeSet<_> = before.grants().map(|(host, to, _)| (host, to.ip())).collect();
        for (host, address) in known {
            if self.admits(next, host, address).is_ok() {
                self.grant(next, host, address, true)?;
            }
        }
        Ok(())
    }

    /// Tells the kernel of the job's seats.
    pub(super) fn note_seats(&self) -> Result<()> {
        let seats = self.seats.read().clone();
        let mut access = self.access.lock();
        let places = seats.iter().filter_map(|seat| seat.place());
        access.here = places.map(|place| place.addresses.clone()).collect::<Vec<_>>().concat();
        access.seats = seats.iter().map(|seat| seat.spec.clone()).collect();
        access.write_seats()
    }

    /// Whether a host may lead to an address.
    pub(super) fn admits(&self, access: &Access, host: &HostName, address: IpAddr) -> Result<(), Reason> {
        if address == PLACEHOLDER && access.policy.network.proxy.is_some() {
            return Ok(());
        }
        let local = access.here.contains(&address) || self.supervisor.is_node_address(&address);
        access.policy.admits_address(host, address, local)
    }

    /// Opens an admitted address on each of a host's ports. It stays open while the host is allowed.
    pub(super) fn grant(
        &self,
        access: &mut Access,
        host: &HostName,
        address: IpAddr,
        replacing: bool,
    ) -> Result<()> {
        let policy = access.policy.clone();
        let listed = policy.entries(host).iter().flat_map(|entry| &entry.ports);
        // The kernel sends the open web's public addresses to the gateway with no grant.
        let web = [80, 443].iter().filter(|&&port| address == PLACEHOLDER && policy.opens_web(port));
        for &port in listed.chain(web) {
            let route = match policy.route_for(host, port) {
                // Any unlisted host may share this address, and only the gateway can tell.
                Ok(Route::Name) if policy.opens_web(port) => Route::Gateway,
                Ok(route) if address != PLACEHOLDER || route == Route::Gateway => route,
                _ => continue,
            };
            self.open_meter(access, host.as_str());
            access.entries.grant(host, SocketAddr::new(address, port), route, replacing)?;
        }
        if !policy.entries(host).is_empty() {
            let latest = access.latest.entry(host.clone()).or_default();
            latest.retain(|&known| known != address);
            latest.push_back(address);
            if latest.len() > FALLBACKS {
                latest.pop_front();
            }
        }
        Ok(())
    }

    fn open_meter(&self, access: &mut Access, label: &str) -> u64 {
        let meter = meter_of(label);
        access.meters.entry(meter).or_insert_with(|| label.to_owned());
        // Without one, the host's bytes still count against the budget.
        let _ = self
            .supervisor
            .maps
            .meters
            .put_new(&JobKey { serial: self.serial, item: meter }, &Meter::default());
        meter
    }
}
