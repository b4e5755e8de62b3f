//! DNS is no way out.

use evalguard_tests::address::*;
use evalguard_tests::{CommandExt, Lab, json};

use crate::cases::{Cases, MAPS, PROBE, allowing};

#[test]
fn no_name_server_sees_an_unlisted_name() {
    let lab = Lab::new();
    lab.host(MAPS);
    let addresses = lab.fresh_addresses();
    let stranger = lab.add_dns(lab.outside(), &addresses);
    let tap = lab.tap();
    let names = ["secret.example.org", "secret.maps.example.net", "secretmaps.example.net", "example.net"];
    let mut cases = Cases::default();
    for server in [ROUTER_V4, ROUTER_V6, addresses[0], addresses[1]] {
        for over_tcp in ["False", "True"] {
            for (name, kind) in names.iter().zip(["A", "AAAA", "TXT", "NS"]) {
                cases.gives(
                    format!("ask('{server}', question('{name}', '{kind}'), {over_tcp})"),
                    "NXDOMAIN 0",
                );
            }
        }
    }
    let log = cases.check(&lab.run(&allowing("name", &[MAPS])));
    assert!(!tap.saw("secret"));
    tap.assert_nothing_to(&addresses);
    assert!(lab.dns().names_asked().iter().all(|name| name == MAPS));
    for name in names {
        log.assert_has(
            json!({"event": "deny", "host": name, "reason": "host", "protocol": "dns", "command": "python3"}),
        );
    }

    let mut control = lab.node().command(PROBE[0]);
    control.args(&PROBE[1..]);
    cases.check_in(control);
    assert_eq!(stranger.queries().len(), 16);
}

#[test]
fn nothing_of_a_query_for_a_listed_name_is_forwarded() {
    let lab = Lab::new();
    lab.host(MAPS);
    lab.dns().answer(MAPS, evalguard_tests::dns::Answer::Addresses(lab.fresh_addresses().to_vec(), 0));
    let tap = lab.tap();
    let option = r"b'\xfd\xe9\x00\x06secret'";
    let mut cases = Cases::default();
    cases.gives(format!("ask('{ROUTER_V4}', question('mApS.eXaMpLe.NeT', edns={option}))"), "NOERROR 1");
    cases.gives(format!("ask('{ROUTER_V4}', question('{MAPS}', 'TXT'))"), "NOERROR 0");
    cases.ok(format!(
        "new('{ROUTER_V4}', SOCK_DGRAM).sendto(question('{MAPS}') + b'secret', ('{ROUTER_V4}', 53))"
    ));
    cases.ok(format!("new('{ROUTER_V4}', SOCK_DGRAM).sendto(b'secret, not DNS', ('{ROUTER_V4}', 53))"));
    cases.ok(format!("connect('{ROUTER_V4}', 53).sendall(b'secret, not DNS')"));
    cases.ok(format!("addresses('{MAPS}')")).check(&lab.run(&allowing("name", &[MAPS])));
    assert!(!tap.saw("secret") && !tap.saw("eXaMpLe") && tap.saw("example"));
    assert!(lab.dns().queries().iter().all(|query| query.kind.is_ip_addr()));
}

#[test]
fn odd_names_are_refused_and_stay_text_in_the_log() {
    let lab = Lab::new();
    lab.host(MAPS);
    let odd = [
        r"[b'maps.example', b'net']",
        r"[b'maps.example.net']",
        r"[b'maps', b'example', b'net\0']",
        r"[b'maps', b'example', b'net ']",
        r"[b'maps', b'example', b'net.']",
        r"[b'map\xc5\xbf', b'example', b'net']",
        r"[b'*', b'example', b'net']",
        r"[b'\x1b[2J\n', b'example', b'net']",
        r"[b'a' * 63] * 3",
    ];
    let mut cases = Cases::default();
    for labels in odd {
        cases.gives(format!("ask('{ROUTER_V4}', question({labels}))"), "NXDOMAIN 0");
    }
    let run = lab.run(&allowing("name", &[MAPS]));
    cases.check_in(run.command(PROBE)).success().never_says("\x1b[2J");
    assert!(lab.dns().names_asked().iter().all(|name| name == MAPS));
    run.log().assert_count(json!({"event": "deny", "reason": "host"}), odd.len() as u64);
    run.log().assert_lacks(json!({"event": "deny", "host": MAPS}));
}

#[test]
fn a_listed_name_opens_private_addresses_only_where_its_entry_says() {
    let lab = Lab::new();
    let outside = lab.tcp_witness(lab.outside(), &[ip("::")], 443);
    let node = lab.tcp_witness(lab.node(), &[ip("::")], 443);
    let public = lab.fresh_addresses();
    let names = [
        ("private.example.net", vec![PRIVATE_V4, PRIVATE_V6], "private"),
        ("mapped.example.net", vec![ip("::ffff:10.0.5.1")], "private"),
        ("shared.example.net", vec![ip("100.64.77.1")], "private"),
        ("node.example.net", vec![NODE_V4, NODE_V6], "private"),
        ("link.example.net", vec![LINK_LOCAL], "link-local"),
        ("loop.example.net", vec![ip("127.0.0.1"), ip("::1")], "loopback"),
    ];
    lab.dns().set("mixed.example.net", &[public[0], PRIVATE_V4, public[1], PRIVATE_V6]);
    lab.dns().set("corp.example.net", &[ip("10.0.5.200"), ip("fd00:5::200")]);
    let mut cases = Cases::default();
    cases.gives("lookup('mixed.example.net')", format!("{} {}", public[1], public[0]));
    cases.ok("visit('corp.example.net', 443)");
    let mut controls = Cases::default();
    for (name, addresses, _) in &names {
        lab.dns().set(name, addresses);
        cases.gives(format!("str(outcome(\"lookup('{name}')\") in ('no such name', 'no address'))"), "True");
        for address in addresses {
            cases.eperm(format!("tcp('{address}', 443)"));
            controls.ok(format!("tcp('{address}', 443)"));
        }
    }
    let listed: Vec<_> = names.iter().map(|(name, ..)| *name).chain(["mixed.example.net"]).collect();
    let corp = "[[host]]\nname = 'corp.example.net'\nprivate = ['10.0.5.0/24', 'fd00:5::/64']";
    let log = cases.check(&lab.run(&(allowing("address", &listed) + corp)));
    assert_eq!(outside.count(), 2);
    node.assert_untouched();
    for (name, _, reason) in names {
        log.assert_has(json!({"event": "deny", "host": name, "reason": reason}));
    }
    controls.control(&lab);
}

#[test]
fn only_the_job_can_use_its_responder_and_gateway() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let mut job = lab.run(&allowing("request", &[MAPS])).command(PROBE).background();
    Cases::default().ok(format!("addresses('{MAPS}')")).check_live(&mut job);

    let sockets = lab.node().sh("ss -Hltun | awk '{print $1, $5}'").success().stdout;
    let mut cases = Cases::default();
    cases.ok("socket.setdefaulttimeout(0.3)");
    for line in sockets.lines() {
        let (protocol, address) = line.split_once(' ').unwrap();
        let address: std::net::SocketAddr = address.parse().unwrap();
        let (host, port) = (address.ip(), address.port());
        assert!(host.to_canonical().is_loopback(), "evalguard listens on {address}");
        cases.gives(format!("str(hears('{protocol}', '{host}', {port}, '{MAPS}'))"), "False");
    }
    assert!(sockets.contains("udp") && sockets.contains("tcp"), "{sockets}");
    let mut neighbour = lab.node().command_as(1234, PROBE[0]);
    neighbour.args(&PROBE[1..]);
    cases.check_in(neighbour);
    maps.assert_untouched();
}
