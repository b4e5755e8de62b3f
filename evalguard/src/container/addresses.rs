//! The addresses of a container's network namespace.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::{Context, Result};

/// The addresses at which other containers can reach the network namespace of this process.
pub fn addresses_of(pid: u32) -> Result<Vec<IpAddr>> {
    let routes = fs::read_to_string(format!("/proc/{pid}/net/fib_trie"));
    let routes = routes.with_context(|| format!("cannot read the addresses of process {pid}"))?;
    // The file is missing where IPv6 is turned off.
    let interfaces = fs::read_to_string(format!("/proc/{pid}/net/if_inet6")).unwrap_or_default();
    Ok(parse(&routes, &interfaces))
}

pub fn parse(fib_trie: &str, if_inet6: &str) -> Vec<IpAddr> {
    let mut found = BTreeSet::new();
    let mut leaf = None;
    for line in fib_trie.lines().map(str::trim) {
        match line.strip_prefix("|-- ") {
            Some(address) => leaf = address.parse::<IpAddr>().ok(),
            None if line == "/32 host LOCAL" => found.extend(leaf),
            None => {}
        }
    }
    let v6 = if_inet6.lines().filter_map(|line| u128::from_str_radix(line.get(..32)?, 16).ok());
    found.extend(v6.map(Ipv6Addr::from).filter(|address| !address.is_unicast_link_local()).map(IpAddr::V6));
    found.into_iter().filter(|address| !address.is_loopback()).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_namespaces_own_reachable_addresses_are_found() {
        let routes = "Local:\n  |-- 127.0.0.1\n   /32 host LOCAL\n  |-- 172.18.0.0\n   /16 link UNICAST\n  \
                      |-- 172.18.0.2\n   /32 host LOCAL\n  |-- 172.18.255.255\n   /32 link BROADCAST\n";
        let interfaces = "00000000000000000000000000000001 01 80 10 80 lo\n\
                          fe800000000000000042acfffe120002 05 40 20 80 eth0\n\
                          fd000000000000000000000000000002 05 40 00 82 eth0\n";
        let found: Vec<_> = super::parse(routes, interfaces).iter().map(ToString::to_string).collect();
        assert_eq!(found, ["172.18.0.2", "fd00::2"]);
    }
}
