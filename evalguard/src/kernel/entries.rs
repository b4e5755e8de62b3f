//! One table's entries in the maps: what one job may reach under one policy.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result, ensure};
use evalguard_common::hello::Name;
use evalguard_common::maps::{Grant, GrantKey, NameKey, RangeKey, Span, Table};
use evalguard_common::{Address, Destination, Protocol, Route};
use ipnet::IpNet;

use super::{Maps, Size};
use crate::policy::HostName;

/// The number by which the kernel knows a host or a range. Never zero.
pub fn meter_of(label: &str) -> u64 {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, label.as_bytes());
    bytemuck::pod_read_unaligned::<u64>(&digest.as_ref()[..8]) | 1
}

/// Counts the grants that a supervisor's jobs hold above their sure ones, so that no map ever fills.
#[derive(Default)]
pub struct Quota(AtomicU32);

/// Dropping it leaves the entries in force: only [`Entries::clear`] removes them.
pub struct Entries {
    pub table: Table,
    maps: Arc<Maps>,
    quota: Arc<Quota>,
    /// The hosts that resolved to each address, in order of port, each with the route that it asks for.
    granted: HashMap<IpAddr, Vec<(HostName, u16, Route)>>,
    count: u32,
    ranges: Vec<RangeKey>,
}

impl Entries {
    pub fn new(maps: &Arc<Maps>, quota: &Arc<Quota>, table: Table) -> Self {
        Self {
            table,
            maps: maps.clone(),
            quota: quota.clone(),
            granted: HashMap::new(),
            count: 0,
            ranges: Vec::new(),
        }
    }

    /// How many grants it holds.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Opens an address and port for a host. Hosts that share them and ask for different routes all
    /// go to the gateway. With `replacing`, it takes the place of a grant in a table that is about
    /// to be cleared, and needs no room of its own.
    pub fn grant(&mut self, host: &HostName, to: SocketAddr, route: Route, replacing: bool) -> Result<()> {
        let sharers = self.sharers(to);
        if sharers.iter().any(|(sharer, ..)| sharer == host) {
            return Ok(());
        }
        let shared_route =
            if sharers.iter().all(|&(.., other)| other == route) { route } else { Route::Gateway };
        self.reserve(replacing)?;
        let place = self.note(host.clone(), to, route);

        // The name goes in before the address opens.
        let (key, meter) = (self.name_key(host, to), meter_of(host.as_str()));
        let any_port = GrantKey { to: Destination { port: 0, ..key.grant.to }, ..key.grant };
        let written = (self.maps.names.put(&key, &if route == Route::Name { meter } else { 0 }))
            .and_then(|()| self.maps.grants.put(&any_port, &Grant::default()))
            .and_then(|()| self.maps.grants.put(&key.grant, &Grant { meter, route: shared_route as u64 }));
        if written.is_err() {
            self.maps.names.remove(&key);
            self.granted.entry(to.ip()).or_default().remove(place);
        }
        written.context("the kernel did not take an address")
    }

    fn sharers(&self, to: SocketAddr) -> &[(HostName, u16, Route)] {
        let hosts = self.granted.get(&to.ip()).map_or(&[][..], Vec::as_slice);
        let rest = &hosts[hosts.partition_point(|&(_, port, _)| port < to.port())..];
        &rest[..rest.partition_point(|&(_, port, _)| port == to.port())]
    }

    /// Returns its place among the address's hosts.
    fn note(&mut self, host: HostName, to: SocketAddr, route: Route) -> usize {
        let hosts = self.granted.entry(to.ip()).or_insert_with(|| Vec::with_capacity(1));
        let place = hosts.partition_point(|&(_, port, _)| port <= to.port());
        hosts.insert(place, (host, to.port(), route));
        place
    }

    fn reserve(&mut self, replacing: bool) -> Result<()> {
        ensure!(self.count < Size::JOB_GRANTS, "the job has its limit of {} addresses", Size::JOB_GRANTS);
        if self.count >= Size::SURE_GRANTS {
            let limit = if replacing { u32::MAX } else { self.maps.size().shared_grants() };
            let taken = self
                .quota
                .0
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| (n < limit).then_some(n + 1));
            ensure!(taken.is_ok(), "the node's jobs have used up the room for addresses");
        }
        self.count += 1;
        Ok(())
    }

    /// Every grant.
    pub fn grants(&self) -> impl Iterator<Item = (&HostName, SocketAddr, Route)> {
        self.granted.keys().flat_map(|&address| {
            self.hosts_at(address)
                .map(move |(host, port, route)| (host, SocketAddr::new(address, port), route))
        })
    }

    /// The hosts that resolved to an address, with their ports and routes.
    pub fn hosts_at(&self, address: IpAddr) -> impl Iterator<Item = (&HostName, u16, Route)> {
        self.granted.get(&address).into_iter().flatten().map(|(host, port, route)| (host, *port, *route))
    }

    pub fn add_span(&mut self, span: Span, port: u16, range: IpNet, value: u64) -> Result<()> {
        let key = self.range_key(span, port, range);
        self.maps.ranges.put(&key, &value).context("the kernel did not take a range")?;
        self.ranges.push(key);
        Ok(())
    }

    /// Makes these the only entries of a span. Those that stay are never absent.
    pub fn set_span(&mut self, span: Span, wanted: impl IntoIterator<Item = (u16, IpAddr)>) -> Result<()> {
        let wanted: HashSet<RangeKey> =
            wanted.into_iter().map(|(port, address)| self.range_key(span, port, address.into())).collect();
        let stale = self.ranges.extract_if(.., |key| key.is(span));
        let had: HashSet<RangeKey> = stale.collect();
        had.difference(&wanted).for_each(|key| self.maps.ranges.remove(key));
        self.ranges.extend(&wanted);
        self.ranges.shrink_to_fit();
        let written = wanted.difference(&had).try_for_each(|key| self.maps.ranges.put(key, &1));
        written.context("the kernel did not take an address")
    }

    /// Removes every entry from the maps.
    pub fn clear(&mut self) {
        for (address, hosts) in std::mem::take(&mut self.granted) {
            let at = |port| SocketAddr::new(address, port);
            let ports = hosts.chunk_by(|a, b| a.1 == b.1).map(|sharers| sharers[0].1);
            ports.chain([0]).for_each(|port| self.maps.grants.remove(&self.grant_key(at(port))));
            hosts.iter().for_each(|(host, port, _)| self.maps.names.remove(&self.name_key(host, at(*port))));
        }
        self.ranges.drain(..).for_each(|key| self.maps.ranges.remove(&key));
        self.quota
            .0
            .fetch_sub(std::mem::take(&mut self.count).saturating_sub(Size::SURE_GRANTS), Ordering::Relaxed);
    }

    /// The tables that an earlier supervisor left in the maps. Their routes are not recovered: each
    /// is there to be replaced by a new table with the same hosts and addresses, and then cleared.
    pub fn recover(maps: &Arc<Maps>, quota: &Arc<Quota>) -> HashMap<Table, Self> {
        let mut tables = HashMap::new();
        let new = |table| Self::new(maps, quota, table);
        for key in maps.names.keys() {
            let GrantKey { table, to } = key.grant;
            let Ok(host) = crate::sys::c_text(&key.name.0).parse() else { continue };
            let entries = tables.entry(table).or_insert_with(|| new(table));
            let _ = entries.reserve(true);
            entries.note(host, SocketAddr::new(to.address.into(), to.port), Route::Gateway);
        }
        for key in maps.ranges.keys() {
            tables.entry(key.table()).or_insert_with(|| new(key.table())).ranges.push(key);
        }
        tables
    }

    fn grant_key(&self, to: SocketAddr) -> GrantKey {
        GrantKey { table: self.table, to: Destination::new(to.ip().into(), to.port(), Protocol::Tcp) }
    }

    fn name_key(&self, host: &HostName, to: SocketAddr) -> NameKey {
        let mut name = Name::default();
        name.0[..host.as_str().len()].copy_from_slice(host.as_str().as_bytes());
        NameKey { grant: self.grant_key(to), name }
    }

    fn range_key(&self, span: Span, port: u16, range: IpNet) -> RangeKey {
        let prefix = range.prefix_len() + (128 - range.max_prefix_len());
        RangeKey::new(self.table, span, port, Address::from(range.network()), prefix)
    }
}
