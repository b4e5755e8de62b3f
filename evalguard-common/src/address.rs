//! One classifier for IPv4 and IPv6 addresses.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

/// An IP address as four words in network byte order. IPv4 is held as `::ffff:a.b.c.d`, so both
/// spellings of an IPv4 address are one value.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, Pod, Zeroable)]
pub struct Address(pub [u32; 4]);

/// What kind of place an address names, whatever the policy says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Public,
    /// Private, reserved, documentation or multicast.
    Private,
    /// Loopback, or the unspecified address, which Linux treats as loopback.
    Loopback,
    LinkLocal,
    /// A cloud's metadata service. No policy opens one.
    Metadata,
}

const MAPPED: u32 = 0xffff_u32.to_be();

impl Address {
    pub const LOOPBACK_V4: Self = Self::v4(0x7f00_0001_u32.to_be());
    pub const LOOPBACK_V6: Self = Self([0, 0, 0, 1_u32.to_be()]);

    /// From an IPv4 address in network byte order.
    pub const fn v4(word: u32) -> Self {
        Self([0, 0, MAPPED, word])
    }

    pub const fn is_v4(&self) -> bool {
        self.0[0] | self.0[1] | (self.0[2] ^ MAPPED) == 0
    }

    /// Where the kernel sends traffic for this address: `0.0.0.0` and `::` mean loopback.
    pub const fn routed(self) -> Self {
        match self.0 {
            [0, 0, MAPPED, 0] => Self::LOOPBACK_V4,
            [0, 0, 0, 0] => Self::LOOPBACK_V6,
            _ => self,
        }
    }

    /// Whether it is in 127.0.0.0/8, or is `::1`.
    pub const fn is_loopback(&self) -> bool {
        let [a, b, c, d] = self.0;
        a | b == 0 && ((c == MAPPED && d.to_ne_bytes()[0] == 127) || (c == 0 && d == 1_u32.to_be()))
    }

    pub fn class(&self) -> Class {
        let [a, b, c, d] = self.0;
        match [a.to_be(), b.to_be(), c.to_be(), d.to_be()] {
            [0, 0, 0xffff, v4] => class_v4(v4),
            // NAT64 reaches the IPv4 address inside, but never this machine's loopback.
            [0x0064_ff9b, 0, 0, v4] => match class_v4(v4) {
                Class::Loopback => Class::Private,
                class => class,
            },
            words => class_v6(words),
        }
    }
}

fn class_v4(address: u32) -> Class {
    match address.to_be_bytes() {
        // Most clouds and GKE; ECS tasks; EKS Pod Identity; Tencent Cloud; Scaleway.
        [169, 254, 169, 254 | 252]
        | [169, 254, 170, 2 | 23]
        | [169, 254, 0, 23]
        | [169, 254, 42, 42]
        // Alibaba Cloud; Volcengine; Azure's wire server; Oracle Cloud Classic.
        | [100, 100, 100, 200]
        | [100, 96, 0, 96]
        | [168, 63, 129, 16]
        | [192, 0, 0, 192] => Class::Metadata,
        [127, ..] | [0, 0, 0, 0] => Class::Loopback,
        [169, 254, ..] => Class::LinkLocal,
        [0 | 10 | 224.., ..]
        | [100, 64..=127, ..]
        | [172, 16..=31, ..]
        | [192, 0, 0 | 2, _]
        | [192, 88, 99, _]
        | [192, 168, ..]
        | [198, 18 | 19, ..]
        | [198, 51, 100, _]
        | [203, 0, 113, _] => Class::Private,
        _ => Class::Public,
    }
}

fn class_v6(words: [u32; 4]) -> Class {
    match words {
        // EC2 and EKS Pod Identity; Alibaba Cloud; Google Cloud; Scaleway; Oracle Cloud, OpenStack; Akamai.
        [0xfd00_0ec2, 0, 0, 0x254 | 0x23]
        | [0xfd00_0100, 0, 0, 0x0100_0200]
        | [0xfd20_00ce, 0, 0, 0x254]
        | [0xfd00_0042, 0, 0, 0x42]
        | [0xfd00_00c1 | 0xfe80_0000, 0, 0, 0xa9fe_a9fe]
        | [0xfd00_a9fe, 0xa9fe_0000, 0, 1] => Class::Metadata,
        [0, 0, 0, 0 | 1] => Class::Loopback,
        [first, ..] => match first {
            0xfe80_0000..=0xfebf_ffff => Class::LinkLocal,
            0x2001_0000..=0x2001_01ff
            | 0x2001_0db8
            | 0x2002_0000..=0x2002_ffff
            | 0x3fff_0000..=0x3fff_0fff => Class::Private,
            0x2000_0000..=0x3fff_ffff => Class::Public,
            _ => Class::Private,
        },
    }
}

// Word by word: a derived comparison calls `memcmp`, a byte loop in a kernel program.
impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (&self.0, &other.0);
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) == 0
    }
}

impl core::hash::Hash for Address {
    fn hash<H: core::hash::Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let v6 = match address {
            IpAddr::V4(v4) => Ipv4Addr::to_ipv6_mapped(&v4),
            IpAddr::V6(v6) => v6,
        };
        bytemuck::cast(v6.octets())
    }
}

impl From<Address> for IpAddr {
    fn from(address: Address) -> Self {
        Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(address)).to_canonical()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn class(text: &str) -> Class {
        Address::from(text.parse::<IpAddr>().unwrap()).class()
    }

    #[test]
    fn ipv4_ranges_end_at_both_edges() {
        let ranges = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 \
            192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 \
            203.0.113.0/24 224.0.0.0/3";
        for range in ranges.split_whitespace() {
            let (base, bits) = range.split_once('/').unwrap();
            let first = base.parse::<Ipv4Addr>().unwrap().to_bits();
            let last = first | u32::MAX >> bits.parse::<u32>().unwrap();
            let inside = [(Some(first), false), (Some(last), false)];
            let outside = [(first.checked_sub(1), true), (last.checked_add(1), true)];
            for (address, public) in inside.into_iter().chain(outside) {
                let Some(address) = address.map(Ipv4Addr::from_bits) else { continue };
                for prefix in ["", "::ffff:", "64:ff9b::"] {
                    let text = format!("{prefix}{address}");
                    assert_eq!(class(&text) == Class::Public, public, "{text}");
                }
            }
        }
    }

    #[test]
    fn ipv6_ranges_end_at_both_edges() {
        for (range, public_inside) in [
            ("2001::/23", false),
            ("2001:db8::/32", false),
            ("2002::/16", false),
            ("3fff::/20", false),
            ("2000::/3", true),
        ] {
            let (base, bits) = range.split_once('/').unwrap();
            let first = base.parse::<Ipv6Addr>().unwrap().to_bits();
            let last = first | u128::MAX >> bits.parse::<u32>().unwrap();
            for (address, inside) in [(first - 1, false), (first, true), (last, true), (last + 1, false)] {
                let text = Ipv6Addr::from_bits(address).to_string();
                assert_eq!(class(&text) == Class::Public, inside == public_inside, "{text}");
            }
        }
    }

    #[test]
    fn special_addresses_have_their_own_class() {
        let metadata = "169.254.169.252 100.96.0.96 fd00:100::100:200 \
            169.254.169.254 169.254.170.2 169.254.170.23 169.254.0.23 169.254.42.42 \
            100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254 fd00:ec2::23 fd20:ce::254 \
            fd00:42::42 fd00:c1::a9fe:a9fe fd00:a9fe:a9fe::1 fe80::a9fe:a9fe \
            ::ffff:169.254.169.254 64:ff9b::169.254.169.254";
        for (addresses, expected) in [
            (metadata, Class::Metadata),
            ("127.0.0.1 127.255.255.255 0.0.0.0 :: ::1 ::ffff:127.0.0.2", Class::Loopback),
            ("169.254.77.1 fe80::1 febf::1", Class::LinkLocal),
            ("fec0::1 fd00::1 ff02::1 ::2 64:ff9b::127.0.0.1 64:ff9b:1::1", Class::Private),
        ] {
            for address in addresses.split_whitespace() {
                assert_eq!(class(address), expected, "{address}");
            }
        }
    }
}
