//! The lab's addresses. The outside holds every address of [`PUBLIC`] and [`NOT_PUBLIC`].

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const NODE_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 77, 0, 2));
pub const NODE_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 2));
/// The outside's end of the cable, and the node's name server.
pub const ROUTER_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 77, 0, 1));
pub const ROUTER_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, 1));
pub const PRIVATE_V4: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 5, 1));
pub const PRIVATE_V6: IpAddr = IpAddr::V6(Ipv6Addr::new(0xfd00, 5, 0, 0, 0, 0, 0, 1));
pub const LINK_LOCAL: IpAddr = IpAddr::V4(Ipv4Addr::new(169, 254, 77, 1));

/// Reserved ranges that stand for the internet. Servers get theirs from the first and the last.
pub const PUBLIC: [&str; 5] =
    ["203.0.113.0/24", "198.51.100.0/24", "192.0.2.0/24", "198.18.0.0/15", "2001:db8::/32"];
pub const NOT_PUBLIC: [&str; 4] = ["10.0.5.0/24", "100.64.77.0/24", "169.254.77.0/24", "fd00:5::/64"];

/// Parses an address.
#[track_caller]
pub fn ip(text: &str) -> IpAddr {
    text.parse().expect("an IP address")
}

/// `policy` with [`PUBLIC`] declared in its `[network]` table, which is added if there is none.
pub fn with_public(policy: &str) -> String {
    let table = format!("[network]\npublic = {PUBLIC:?}\n");
    if policy.contains("[network]\n") {
        policy.replacen("[network]\n", &table, 1)
    } else {
        format!("{policy}\n{table}")
    }
}
