//! Which addresses and ports a job reaches, and who reaches it.

use evalguard_tests::address::*;
use evalguard_tests::{CommandExt, Lab, json};

use crate::cases::{Attached, Cases, MAPS, PROBE, allowing, ranges};

#[test]
fn only_granted_addresses_and_ports_are_reached() {
    let lab = Lab::new();
    let (maps, other) = (lab.fresh_addresses(), lab.fresh_addresses());
    lab.dns().set(MAPS, &maps);
    lab.outside().ip("address add fe80::77/64 dev lab0 nodad\nroute add local 64:ff9b::a00:501 dev lo\n");
    let refused = [
        (other[0], "address"),
        (other[1], "address"),
        (PRIVATE_V4, "private"),
        (PRIVATE_V6, "private"),
        (ip("100.64.77.1"), "private"),
        (ip("64:ff9b::a00:501"), "private"),
        (LINK_LOCAL, "link-local"),
    ];
    let allowed = lab.tcp_witness(lab.outside(), &[ip("::")], 7000);
    let wrong_port = lab.tcp_witness(lab.outside(), &maps, 7001);
    let tap = lab.tap();

    let mut cases = Cases::default();
    cases.ok(format!("visit('{MAPS}', 7000)")).ok(format!("tcp('::ffff:{}', 7000)", maps[0]));
    for (address, _) in refused {
        cases.eperm(format!("tcp('{address}', 7000)")).eperm(format!("fast_open('{address}', 7000)"));
        if address.is_ipv4() {
            cases.eperm(format!("tcp('::ffff:{address}', 7000)"));
        }
    }
    cases.eperm("tcp('fe80::77%eth0', 7000)");
    for address in maps {
        cases.eperm(format!("tcp('{address}', 7001)"));
    }
    let log = cases.check(&lab.run(&allowing("address", &["maps.example.net:7000"])));

    assert_eq!(allowed.count(), 3);
    wrong_port.assert_untouched();
    tap.assert_nothing_to(&refused.map(|(address, _)| address));
    log.assert_count(json!({"event": "allow", "host": MAPS, "port": 7000, "protocol": "tcp"}), 3);
    for (address, reason) in refused {
        let denial = json!({"event": "deny", "address": address, "port": 7000, "reason": reason, "command": "python3"});
        log.assert_count(denial, if address.is_ipv4() { 3 } else { 2 });
    }
    log.assert_count(json!({"event": "deny", "address": "fe80::77", "reason": "link-local"}), 1);
    log.assert_count(json!({"event": "deny", "host": MAPS, "port": 7001, "reason": "port"}), 2);
    assert_eq!(log.end()["connects"], 3);
    assert_eq!(log.end()["denials"], log.count(json!({"event": "deny"})));
    cases.control(&lab);
}

#[test]
fn an_empty_policy_allows_nothing() {
    let lab = Lab::new();
    let maps = lab.fresh_addresses();
    lab.dns().set(MAPS, &maps);
    let witness = lab.tcp_witness(lab.outside(), &maps, 443);
    let mut cases = Cases::default();
    cases.gives(format!("visit('{MAPS}', 443)"), "no such name");
    for address in maps {
        cases.eperm(format!("tcp('{address}', 443)"));
    }
    cases.check(&lab.run("version = 1\nallow = []"));
    cases.check_in(lab.evalguard(["run", "--"].iter().chain(&PROBE))).success();
    witness.assert_untouched();
    assert!(lab.dns().queries().is_empty());
    cases.control(&lab);
}

#[test]
fn a_range_opens_its_addresses_ports_and_protocol_only() {
    let lab = Lab::new();
    lab.tcp_witness(lab.outside(), &[ip("::")], 5432);
    lab.tcp_witness(lab.outside(), &[ip("::")], 5433);
    let (inside, beyond) = (
        ["10.0.5.4", "10.0.5.7", "fd00:5::4", "fd00:5::7"],
        ["10.0.5.3", "10.0.5.8", "fd00:5::3", "fd00:5::8"],
    );
    let datagrams = lab.udp_witness(lab.outside(), &inside.map(ip), 5432);
    let tap = lab.tap();
    let mut cases = Cases::default();
    for (address, neighbour) in inside.iter().zip(beyond) {
        cases.ok(format!("tcp('{address}', 5432)")).eperm(format!("tcp('{neighbour}', 5432)"));
        cases.eperm(format!("tcp('{address}', 5433)")).eperm(format!("udp('{address}', 5432)"));
    }
    let policy = "version = 1
        [[range]]\ncidr = '10.0.5.4/30'\nports = [5432]
        [[range]]\ncidr = 'fd00:5::4/126'\nports = [5432]";
    let log = cases.check(&lab.run(policy));
    tap.assert_nothing_to(&beyond.map(ip));
    datagrams.assert_untouched();
    log.assert_count(json!({"event": "allow", "port": 5432}), 4);
    for reason in ["private", "port", "protocol"] {
        log.assert_count(json!({"event": "deny", "reason": reason}), 4);
    }
    cases.control(&lab);
}

#[test]
fn the_nodes_services_are_refused_and_the_jobs_own_work() {
    let lab = Lab::new();
    let stream = lab.tcp_witness(lab.node(), &[ip("::")], 7000);
    let datagram = lab.udp_witness(lab.node(), &[ip("::")], 7000);
    let mut cases = Cases::default();
    cases.ok("serve('::', 8000)").ok("serve('::', 8000, SOCK_DGRAM)");
    cases.ok("serve('127.0.0.1', 8001)").ok("tcp('127.0.0.1', 8001)");
    let node = [NODE_V4, NODE_V6].map(|address| address.to_string());
    for address in ["127.0.0.1", "127.9.9.9", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1", &node[0], &node[1]]
    {
        cases.eperm(format!("tcp('{address}', 7000)")).eperm(format!("udp('{address}', 7000)"));
        cases.ok(format!("tcp('{address}', 8000)")).ok(format!("udp('{address}', 8000)"));
    }
    let log = cases.check(&lab.run("version = 1"));
    stream.assert_untouched();
    datagram.assert_untouched();
    log.assert_count(json!({"event": "deny", "reason": "loopback", "port": 7000}), 12);
    log.assert_count(json!({"event": "deny", "reason": "private", "port": 7000}), 4);
    assert_eq!(log.end()["connects"], 0);
    cases.control(&lab);
}

#[test]
fn its_own_servers_answer_with_syn_cookies() {
    let lab = Lab::new();
    lab.node().sysctl("ipv4/tcp_syncookies", "2");
    let mut cases = Cases::default();
    cases.ok("serve('::', 8000)").ok("tcp('127.0.0.1', 8000)").ok("tcp('::1', 8000)");
    cases.check(&lab.run("version = 1")).assert_lacks(json!({"event": "deny"}));
}

#[test]
fn waiting_for_its_own_server_is_no_denial() {
    let lab = Lab::new();
    let mut cases = Cases::default();
    cases.gives("tcp('127.0.0.1', 8000)", "ECONNREFUSED").gives("tcp('::1', 8000)", "ECONNREFUSED");
    cases.ok("serve('::', 8000)").ok("tcp('127.0.0.1', 8000)").ok("tcp('::1', 8000)");
    assert_eq!(cases.check(&lab.run("version = 1")).end()["denials"], 0);
}

#[test]
fn a_listener_on_another_address_does_not_open_the_nodes_port() {
    let lab = Lab::new();
    let service = lab.tcp_witness(lab.node(), &[ip("127.0.0.1"), ip("::1")], 7000);
    let mut cases = Cases::default();
    cases.ok("serve('127.0.0.2', 7000)").ok("tcp('127.0.0.2', 7000)");
    cases.eperm("tcp('127.0.0.1', 7000)").eperm("tcp('0.0.0.0', 7000)").eperm("tcp('::1', 7000)");
    cases.check(&lab.run("version = 1"));
    service.assert_untouched();
    cases.control(&lab);
}

#[test]
fn a_port_shared_with_the_node_leads_only_to_the_jobs_own_listener() {
    let script = include_str!("shared_port.py");
    let lab = Lab::new();
    let server = lab.node().command("python3").args(["-c", script, "serve"]).background();
    server.wait_for("listening");
    let job = ["python3", "-c", script, "share"];
    lab.run("version = 1").options(["--user", "root"]).command(job).outcome().success().stdout_has("own");
    assert!(!server.stdout().contains("accepted"));
    lab.node().command(job[0]).args(&job[1..]).outcome().success();
    server.wait_for("accepted");
}

#[test]
fn a_policy_can_open_one_port_of_the_node() {
    let lab = Lab::new();
    let [model, other] = [8000, 8001].map(|port| lab.tcp_witness(lab.node(), &[ip("::")], port));
    let mut cases = Cases::default();
    cases.ok("visit('localhost', 8000)").ok("tcp('::1', 8000)").eperm("visit('localhost', 8001)");
    cases.check(&lab.run(&allowing("address", &["localhost:8000"])));
    assert!(model.count() >= 2);
    other.assert_untouched();
    cases.control(&lab);
}

#[test]
fn jobs_share_neither_grants_nor_listeners() {
    let lab = Lab::new();
    let maps = lab.fresh_addresses();
    lab.dns().set(MAPS, &maps);
    let witness = lab.tcp_witness(lab.outside(), &maps, 443);
    let mut first = lab.run(&allowing("address", &[MAPS])).command(PROBE).background();
    Cases::default().ok(format!("visit('{MAPS}', 443)")).ok("serve('::', 8000)").check_live(&mut first);

    let mut cases = Cases::default();
    for address in maps {
        cases.eperm(format!("tcp('{address}', 443)"));
    }
    cases.eperm("tcp('127.0.0.1', 8000)").eperm("tcp('::1', 8000)");
    cases.check(&lab.run("version = 1"));
    assert_eq!(witness.count(), 2);
    Cases::default().ok("tcp('127.0.0.1', 8000)").ok(format!("visit('{MAPS}', 443)")).check_live(&mut first);
    first.wait().success();
}

#[test]
fn only_published_ports_accept_connections_from_outside() {
    let lab = Lab::new();
    let run = lab.run("version = 1\n[network]\nlisten = [8000]");
    let mut job = run.command(PROBE).background();
    Cases::default().ok("serve('::', 8000)").ok("serve('::', 8001)").check_live(&mut job);
    let mut cases = Cases::default();
    for address in [NODE_V4, NODE_V6] {
        cases.ok(format!("tcp('{address}', 8000)"));
    }
    cases.ok("socket.setdefaulttimeout(0.3)");
    for address in [NODE_V4, NODE_V6] {
        cases.gives(format!("connect('{address}', 8001)"), "timeout");
    }
    let mut visitor = lab.outside().command(PROBE[0]);
    visitor.args(&PROBE[1..]);
    cases.check_in(visitor);
    job.wait().success();

    let log = run.log();
    for address in [ROUTER_V4, ROUTER_V6] {
        log.assert_count(json!({"event": "allow", "inbound": true, "address": address, "port": 8000}), 1);
        log.assert_has(json!({"event": "deny", "inbound": true, "address": address, "port": 8001}));
    }
    assert_eq!(log.end()["sent"], 8);
}

#[test]
fn child_cgroups_are_guarded_as_the_same_job() {
    let lab = Lab::new();
    let (allowed, other) = (lab.fresh_addresses(), lab.fresh_addresses());
    let witness = lab.tcp_witness(lab.outside(), &[ip("::")], 7000);
    let job = Attached::new(&lab, &format!("version = 1\n{}", ranges(&allowed, "tcp", 7000)));
    let child = lab.add_cgroup("attached/a/b").join("cgroup.procs");
    let mut cases = Cases::default();
    cases.ok("serve('::', 8000)").ok(format!("open({child:?}, 'wb', 0).write(b'0')"));
    cases.ok("tcp('127.0.0.1', 8000)").ok("tcp('::1', 8000)");
    for (allowed, other) in allowed.iter().zip(other) {
        cases.ok(format!("tcp('{allowed}', 7000)")).eperm(format!("tcp('{other}', 7000)"));
    }
    cases.check_in(job.command(&PROBE)).success();
    assert_eq!(witness.count(), 2);
    let log = job.finish();
    assert_eq!((&log.end()["connects"], &log.end()["denials"]), (&json!(2), &json!(2)));
}
