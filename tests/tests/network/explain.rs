//! The loaded programs and `policy explain` agree, on seeded random policies.

use std::net::SocketAddr;

use evalguard_tests::address::ip;
use evalguard_tests::{CommandExt, Lab, json};

use crate::cases::Cases;

/// Blocks of sixteen addresses that the outside holds, with the prefix length of one address.
const BLOCKS: [(&str, u32); 5] =
    [("198.51.100.", 32), ("10.0.5.", 32), ("100.64.77.", 32), ("2001:db8:7::", 128), ("fd00:5::", 128)];

struct Dice(u64);

impl Dice {
    fn roll(&mut self, sides: u32) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as u32 % sides
    }

    /// A network of up to `1 << most_bits` addresses, as its first address and prefix length.
    fn network(&mut self, most_bits: u32) -> (String, u32) {
        let ((start, length), bits) = (BLOCKS[self.roll(5) as usize], self.roll(most_bits + 1));
        let last = 16 + (self.roll(16) >> bits << bits);
        (if length == 32 { format!("{start}{last}") } else { format!("{start}{last:x}") }, length - bits)
    }
}

#[test]
fn the_kernel_and_explain_give_the_same_verdicts() {
    let lab = Lab::new();
    for port in 7000..7003 {
        lab.tcp_witness(lab.outside(), &[ip("::")], port);
    }
    for seed in 0..3 {
        let (mut dice, mut policy) = (Dice(seed), "version = 1\n".to_owned());
        for _ in 0..20 {
            let ((address, length), port) = (dice.network(4), 7000 + dice.roll(2));
            let protocol = ["tcp", "tcp", "udp"][dice.roll(3) as usize];
            policy += &format!(
                "[[range]]\ncidr = '{address}/{length}'\nports = [{port}]\nprotocol = '{protocol}'\n"
            );
        }
        let run = lab.run(&policy);
        let (mut cases, mut denied) = (Cases::default(), Vec::new());
        for _ in 0..50 {
            let to = SocketAddr::new(ip(&dice.network(0).0), 7000 + dice.roll(3) as u16);
            let explained =
                lab.evalguard(["policy", "explain"]).arg(&run.policy_path).arg(to.to_string()).outcome();
            let attempt = format!("tcp('{}', {})", to.ip(), to.port());
            if explained.code == 0 {
                cases.ok(attempt);
            } else {
                cases.eperm(attempt);
                denied.push((to, explained.exits(1)));
            }
        }
        let log = cases.check(&run);
        assert!((5..50).contains(&denied.len()), "seed {seed} tries only one verdict");
        for (to, explained) in denied {
            let record = log.assert_has(json!({"event": "deny", "address": to.ip(), "port": to.port()}));
            explained.stdout_has(&format!("reason     {}\n", record["reason"].as_str().unwrap()));
        }
    }
}
