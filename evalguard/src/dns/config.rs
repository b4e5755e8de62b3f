//! resolv.conf(5) and hosts(5).

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use resolv_conf::ScopedIp;

use crate::policy::HostName;

/// The C library asks no more than these.
const MAX_SERVERS: usize = 3;

#[derive(Clone, Debug)]
pub struct Config {
    pub servers: Vec<ScopedIp>,
    /// In lower case, with no trailing dot.
    pub search: Vec<String>,
    pub ndots: usize,
    pub timeout: Duration,
    pub edns: bool,
    pub only_tcp: bool,
}

impl Config {
    pub fn system() -> Self {
        Self::parse(&std::fs::read("/etc/resolv.conf").unwrap_or_default())
    }

    /// Like the C library, it passes over lines that it does not understand.
    pub fn parse(text: &[u8]) -> Self {
        let (file, _) = resolv_conf::Config::parse_with_errors(text);
        let mut servers = file.nameservers.clone();
        servers.truncate(MAX_SERVERS);
        if servers.is_empty() {
            servers.push(ScopedIp::V4(Ipv4Addr::LOCALHOST));
        }
        let mut search: Vec<String> = file.get_last_search_or_domain().cloned().collect();
        if search.is_empty() {
            search.extend(file.get_system_domain());
        }
        let search = search.iter().map(|domain| domain.trim_end_matches('.').to_ascii_lowercase());
        Self {
            servers,
            search: search.filter(|domain| !domain.is_empty()).collect(),
            ndots: file.ndots as usize,
            timeout: Duration::from_secs(file.timeout.clamp(1, 30).into()),
            edns: file.edns0,
            only_tcp: file.use_vc,
        }
    }
}

#[derive(Debug, Default)]
pub struct Hosts(HashMap<HostName, Vec<IpAddr>>);

impl Hosts {
    /// The system's file. It is parsed again only when it has changed.
    pub fn system() -> Arc<Self> {
        type Version = Option<(u64, i64, i64, u64)>;
        static LAST: Mutex<Option<(Version, Arc<Hosts>)>> = Mutex::new(None);
        const PATH: &str = "/etc/hosts";
        let version = std::fs::metadata(PATH).ok().map(|m| (m.ino(), m.ctime(), m.ctime_nsec(), m.size()));
        let mut last = LAST.lock();
        last.take_if(|(seen, _)| *seen != version);
        let read = || Self::parse(&String::from_utf8_lossy(&std::fs::read(PATH).unwrap_or_default()));
        last.get_or_insert_with(|| (version, Arc::new(read()))).1.clone()
    }

    pub fn parse(text: &str) -> Self {
        let mut hosts = HashMap::<HostName, Vec<IpAddr>>::new();
        for line in text.trim_start_matches('\u{feff}').lines() {
            let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
            let Some(address) = words.next().and_then(|word| word.parse::<IpAddr>().ok()) else { continue };
            for name in words.flat_map(str::parse) {
                hosts.entry(name).or_default().push(address.to_canonical());
            }
        }
        Self(hosts)
    }

    pub fn get(&self, name: &HostName) -> Option<&[IpAddr]> {
        self.0.get(name).map(Vec::as_slice)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_read_as_people_save_them() {
        let hosts = Hosts::parse(
            "\u{feff}192.0.2.1\tA.example. b.example # c.example\r\n\r\nodd\r\n2001:db8::1 a.example",
        );
        let addresses = |name: &str| hosts.get(&name.parse().unwrap()).map(<[IpAddr]>::len);
        assert_eq!(["a.example", "b.example", "c.example"].map(addresses), [Some(2), Some(1), None]);

        let config = Config::parse(
            b"nonsense\r\nnameserver 192.0.2.53\r\nsearch Corp.example. .\r\noptions ndots:5\r\n",
        );
        assert_eq!(config.servers, ["192.0.2.53".parse::<ScopedIp>().unwrap()]);
        assert_eq!(Config::parse("nameserver 192.0.2.53\n".repeat(4).as_bytes()).servers.len(), 3);
        assert_eq!((config.search, config.ndots), (vec!["corp.example".to_owned()], 5));
    }
}
