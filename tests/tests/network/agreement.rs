//! The loaded kernel programs and `policy explain` give the same verdict, for random policies.

use std::net::{IpAddr, SocketAddr};

use evalguard_tests::{CommandExt, Lab, json};

use crate::cases::Cases;

/// Ranges that the lab's outside holds: declared public, private and link-local.
const HELD: [&str; 6] = ["198.51.100.0", "2001:db8::", "10.0.5.0", "100.64.77.0", "fd00:5::", "169.254.77.0"];
const PORTS: [u16; 3] = [443, 5432, 65535];

/// A seeded generator (xorshift).
struct Dice(u64);

impl Dice {
    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        choices[(self.0 >> 8) as usize % choices.len()]
    }
}

fn at(base: &str, offset: u8) -> IpAddr {
    match base.parse().unwrap() {
        IpAddr::V4(base) => IpAddr::V4((base.to_bits() + u32::from(offset)).into()),
        IpAddr::V6(base) => IpAddr::V6((base.to_bits() + u128::from(offset)).into()),
    }
}

#[test]
fn the_kernel_and_explain_agree_at_the_edges_of_random_ranges() {
    let lab = Lab::new();
    let (mut dice, mut reasons) = (Dice(0x9e37_79b9_7f4a_7c15), std::collections::BTreeSet::new());
    for _ in 0..4 {
        let (mut policy, mut targets) = ("version = 1\n".to_owned(), std::collections::BTreeSet::new());
        for _ in 0..8 {
            let (base, first, width) = (dice.pick(&HELD), dice.pick(&[32, 64, 96]), dice.pick(&[0, 1, 3, 5]));
            let (port, protocol) = (dice.pick(&PORTS), dice.pick(&["tcp", "udp"]));
            let prefix = if at(base, 0).is_ipv4() { 32 } else { 128 } - width;
            policy += &format!(
                "[[range]]\ncidr = '{}/{prefix}'\nports = [{port}]\nprotocol = '{protocol}'\n",
                at(base, first)
            );
            for offset in [first - 1, first, first + (1 << width) - 1, first + (1 << width)] {
                let other = dice.pick(&PORTS);
                let to = SocketAddr::new(at(base, offset), dice.pick(&[port, port, other]));
                targets.insert((to, dice.pick(&[protocol, protocol, "tcp", "udp"])));
            }
        }

        let file = lab.policy("explained.toml", &policy);
        let (mut cases, mut records) = (Cases::default(), Vec::new());
        for (to, protocol) in targets {
            let mut explain = lab.evalguard(["policy", "explain"]);
            let said = explain.arg(&file).arg(format!("{protocol}://{to}")).outcome();
            let reason =
                said.stdout.lines().find_map(|line| line.trim().strip_prefix("reason")).map(str::trim);
            assert_eq!(said.code, i32::from(reason.is_some()), "{}{}", said.stdout, said.stderr);
            let kind = if protocol == "tcp" { "SOCK_STREAM" } else { "SOCK_DGRAM" };
            cases.gives(
                format!("knock({kind}, '{}', {})", to.ip(), to.port()),
                reason.map_or("ok", |_| "EPERM"),
            );
            let mut record =
                reason.map_or(json!({"event": "allow"}), |reason| json!({"event": "deny", "reason": reason}));
            (record["address"], record["port"], record["protocol"]) =
                (json!(to.ip()), json!(to.port()), json!(protocol));
            records.push(record);
            reasons.insert(reason.unwrap_or("allowed").to_owned());
        }
        let log = cases.check(&lab.run(&policy));
        records.into_iter().for_each(|record| log.assert_count(record, 1));
    }
    assert_eq!(Vec::from_iter(reasons), ["address", "allowed", "link-local", "port", "private", "protocol"]);
}
