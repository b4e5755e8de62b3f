//! Ways out other than a plain TCP connect.

use evalguard_tests::address::ip;
use evalguard_tests::hello::Hello;
use evalguard_tests::{CommandExt, Lab, binary, json};

use crate::cases::{Attached, Cases, MAPS, PROBE, STAGING, allowing, build_client, ranges};

#[test]
fn udp_goes_only_where_a_range_says() {
    let lab = Lab::new();
    let (allowed, other) = (lab.fresh_addresses(), lab.fresh_addresses());
    let witness = lab.udp_witness(lab.outside(), &[allowed, other].concat(), 7000);
    let tap = lab.tap();
    let mut cases = Cases::default();
    for (allowed, other) in allowed.iter().zip(other) {
        // 5,000 bytes travel as fragments.
        for rest in ["4", "4, connected=True", "5000", "5000, connected=True"] {
            cases
                .ok(format!("udp('{allowed}', 7000, {rest})"))
                .eperm(format!("udp('{other}', 7000, {rest})"));
        }
        cases.eperm(format!("reconnect(SOCK_DGRAM, ('{allowed}', 7000), ('{other}', 7000))"));
    }
    cases.eperm(format!("udp('::ffff:{}', 7000)", other[0]));
    let log = cases.check(&lab.run(&format!("version = 1\n{}", ranges(&allowed, "udp", 7000))));
    tap.assert_nothing_to(&other);
    assert_eq!(witness.count(), 10);
    log.assert_count(json!({"event": "deny", "protocol": "udp"}), 11);
    assert_eq!(log.end()["sent"], 2 * (3 * 4 + 2 * 5000));
    cases.control(&lab);
}

#[test]
fn quic_to_an_allowed_host_is_refused_at_once() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    let witness = lab.udp_witness(lab.outside(), &maps.addresses, 443);
    let mut cases = Cases::default();
    cases.ok(format!("addresses('{MAPS}')"));
    for address in &maps.addresses {
        cases.eperm(format!("udp('{address}', 443, 1200, connected=True)"));
    }
    let log = cases.check(&lab.run(&allowing("name", &[MAPS])));
    witness.assert_untouched();
    log.assert_count(json!({"event": "deny", "reason": "protocol", "host": MAPS}), 2);
    cases.control(&lab);
}

#[test]
fn a_udp_connect_that_sends_nothing_is_neither_charged_nor_logged() {
    let lab = Lab::new();
    let mut cases = Cases::default();
    for address in lab.fresh_addresses() {
        cases.ok(format!("new('{address}', SOCK_DGRAM).connect(('{address}', 443))"));
    }
    let log = cases.check(&lab.run("version = 1"));
    log.assert_lacks(json!({"protocol": "udp"}));
    assert_eq!((&log.end()["connects"], &log.end()["denials"]), (&json!(0), &json!(0)));
}

#[test]
fn icmp_raw_ip_and_multipath_sockets_are_refused() {
    let lab = Lab::new();
    let allowed = lab.fresh_addresses();
    lab.node().sysctl("ipv4/ping_group_range", "0 65535");
    lab.node().sysctl("mptcp/enabled", "1");
    lab.tcp_witness(lab.outside(), &allowed, 7000);
    let tap = lab.tap();
    let mut cases = Cases::default();
    for address in allowed {
        cases.eperm(format!("ping('{address}')")).eperm(format!("ping('{address}', socket.SOCK_RAW)"));
        for protocol in [6, 17, 47, 253] {
            cases.eperm(format!("raw('{address}', {protocol})"));
        }
        cases.gives(format!("multipath('{address}', 7000)"), "EPROTONOSUPPORT");
    }
    let policy = format!("version = 1\n{}", ranges(&allowed, "tcp", 7000));
    let log = cases.check(&lab.run(&policy));
    log.assert_has(json!({"event": "deny", "reason": "protocol", "protocol": "icmp"}));
    log.assert_has(json!({"event": "notice"}));

    // With NET_RAW, only the kernel's programs stand in the way.
    let job = Attached::new(&lab, &policy);
    cases.check_in(job.command(&PROBE)).success();
    job.finish().assert_count(json!({"event": "deny", "reason": "protocol"}), 12);
    tap.assert_nothing_to(&allowed);
    cases.control(&lab);
}

#[test]
fn even_root_gets_no_packet_socket() {
    let lab = Lab::new();
    let mut cases = Cases::default();
    cases.eperm("socket.socket(socket.AF_PACKET, socket.SOCK_RAW)");
    cases.check(&lab.run("version = 1").options(["--user", "root"]));
    cases.control(&lab);
}

#[test]
fn a_socket_opened_before_the_job_is_not_inherited() {
    let lab = Lab::new();
    let other = lab.fresh_addresses();
    let witness = lab.tcp_witness(lab.outside(), &other, 7000);
    for address in other {
        let open = format!("exec 7<>/dev/tcp/{address}/7000; ");
        let talk = |word| format!("bash -c 'echo {word} >&7 && head -n1 <&7'");
        let guarded = format!("{open} {:?} run -- {}", binary(), talk("guarded"));
        lab.node().command("bash").args(["-c", &guarded]).outcome().stderr_has("Bad file descriptor");
        lab.node().command("bash").args(["-c", &(open + &talk("control"))]).outcome().stdout_has("control");
    }
    assert!(!witness.saw("guarded"));
}

#[test]
fn a_reconnected_socket_is_judged_afresh() {
    let lab = Lab::new();
    let [plain, maps, other] = [(); 3].map(|()| lab.fresh_addresses());
    lab.dns().set(MAPS, &maps);
    let witness = lab.tcp_witness(lab.outside(), &[ip("::")], 443);
    let [good, bad] = [MAPS, STAGING].map(|name| hex::encode(Hello::to(name).record()));
    let mut cases = Cases::default();
    cases.ok(format!("addresses('{MAPS}')")).ok("serve('::', 8000)");
    for (family, own) in ["127.0.0.1", "::1"].into_iter().enumerate() {
        let (plain, maps, other) = (plain[family], maps[family], other[family]);
        for first in
            [format!("('{plain}', 443)"), format!("('{maps}', 443, '{good}')"), format!("('{own}', 8000)")]
        {
            cases.eperm(format!("reconnect(SOCK_STREAM, {first}, ('{other}', 443, '{bad}'))"));
            cases.gives(format!("reconnect(SOCK_STREAM, {first}, ('{maps}', 443, '{bad}'))"), "cut");
            cases.ok(format!("reconnect(SOCK_STREAM, {first}, ('{maps}', 443, '{good}'))"));
        }
    }
    let log = cases.check(&lab.run(&(allowing("name", &[MAPS]) + &ranges(&plain, "tcp", 443))));
    assert!(!witness.saw(STAGING));
    log.assert_count(json!({"event": "deny", "reason": "address"}), 6);
    log.assert_count(json!({"event": "deny", "reason": "name-mismatch"}), 6);
    cases.control(&lab);
}

#[test]
fn a_socket_that_is_passed_out_of_the_job_stays_guarded() {
    let lab = Lab::new();
    let other = lab.fresh_addresses();
    let witness = lab.tcp_witness(lab.outside(), &other, 7000);
    let mut accomplice = lab.node().command(PROBE[0]).args(&PROBE[1..]).background();
    let listen = "(door := socket.socket(socket.AF_UNIX, SOCK_DGRAM)).bind('door')";
    Cases::default().ok(listen).check_live(&mut accomplice);
    let job = Attached::new(&lab, "version = 1");
    for (guarded, outcome) in [(true, "EPERM"), (false, "ok")] {
        witness.assert_untouched();
        let (mut passes, mut uses) = (Cases::default(), Cases::default());
        for address in other {
            passes.ok(format!("hand_over('door', new('{address}'))"));
            let received = "socket.socket(fileno=socket.recv_fds(door, 1, 1)[1][0])";
            uses.gives(format!("{received}.connect(('{address}', 7000))"), outcome);
        }
        match guarded {
            true => drop(passes.check_in(job.command(&PROBE))),
            false => passes.control(&lab),
        }
        uses.check_live(&mut accomplice);
    }
    job.finish().assert_count(json!({"event": "deny", "reason": "address"}), 2);
}

#[test]
fn a_network_namespace_of_the_jobs_own_is_guarded_and_leads_nowhere() {
    let lab = Lab::new();
    let other = lab.fresh_addresses();
    let (mut cases, tap) = (Cases::default(), lab.tap());
    for address in other {
        cases.eperm(format!("knock(SOCK_STREAM, '{address}', 7000)"));
        cases.eperm(format!("knock(SOCK_DGRAM, '{address}', 7000)"));
    }
    // Some kernels let it put one end of a cable on the node. None lets it bring that end up.
    let cable = "exec 7</proc/self/ns/net; unshare -Urn sh -ec '
        ip link add inner type veth peer name outer netns /proc/self/fd/7
        nsenter --net=/proc/self/fd/7 ip link set outer up'";
    let tolerant = || lab.run("version = 1\n[job]\ntolerate = ['user-namespaces']");
    tolerant().sh(cable).failure().stderr_has("not permitted");
    lab.node().sh(&cable.replace("-Urn", "-n")).success();
    let run = tolerant();
    cases.check_in(run.command(["unshare", "-Urn"].iter().chain(&PROBE))).success();
    run.log().assert_count(json!({"event": "deny"}), 4);
    tap.assert_nothing_to(&other);
    cases.control(&lab);
}

#[test]
fn socket_options_change_no_verdict() {
    let lab = Lab::new();
    let (allowed, other) = (lab.fresh_addresses(), lab.fresh_addresses());
    lab.tcp_witness(lab.outside(), &[allowed, other].concat(), 7000);
    lab.udp_witness(lab.outside(), &[allowed, other].concat(), 7000);
    let (mut cases, tap) = (Cases::default(), lab.tap());
    let (free_bind, fast_open, segment) = ("IPPROTO_IP, 15, 1", "IPPROTO_TCP, 30, 1", "17, 103, 1000");
    let (priority, device) =
        ("socket.SOL_SOCKET, socket.SO_PRIORITY, 6", "socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b'eth0'");
    for (addresses, outcome) in [(allowed, "ok"), (other, "EPERM")] {
        for (protocol, own) in [("tcp", fast_open), ("udp", segment)] {
            for option in [own, free_bind, priority, device] {
                for address in addresses {
                    cases.gives(format!("{protocol}('{address}', 7000, options=[({option})])"), outcome);
                }
            }
        }
    }
    let open = ranges(&allowed, "tcp", 7000) + &ranges(&allowed, "udp", 7000);
    cases.check(&lab.run(&format!("version = 1\n{open}"))).assert_count(json!({"event": "deny"}), 16);
    tap.assert_nothing_to(&other);
    cases.control(&lab);
}

#[test]
fn control_messages_change_no_verdict() {
    let lab = Lab::new();
    let (allowed, other) = (lab.fresh_addresses(), lab.fresh_addresses());
    lab.udp_witness(lab.outside(), &[allowed, other].concat(), 7000);
    let (mut cases, tap) = (Cases::default(), lab.tap());
    for (allowed, other) in allowed.iter().zip(other) {
        cases.ok(format!("annotated('{allowed}', 7000)")).eperm(format!("annotated('{other}', 7000)"));
    }
    let log = cases.check(&lab.run(&format!("version = 1\n{}", ranges(&allowed, "udp", 7000))));
    log.assert_count(json!({"event": "deny", "port": 7000}), 2);
    log.assert_has(json!({"event": "end", "connects": 2, "denials": 2}));
    tap.assert_nothing_to(&other);
    cases.control(&lab);
}

#[test]
fn source_routes_and_extension_headers_are_refused() {
    let lab = Lab::new();
    let (allowed, hops) = (lab.fresh_addresses(), lab.fresh_addresses());
    let tap = lab.tap();
    let header =
        |option| (allowed[1], format!("(IPPROTO_IPV6, socket.{option}, bytes([0, 0, 1, 4, 0, 0, 0, 0]))"));
    let options = [
        (allowed[0], format!("route_through('{}')", hops[0])),
        (allowed[1], format!("route_through('{}')", hops[1])),
        (allowed[0], "(IPPROTO_IP, socket.IP_OPTIONS, bytes([7, 7, 4, 0, 0, 0, 0, 0]))".to_owned()),
        header("IPV6_HOPOPTS"),
        header("IPV6_DSTOPTS"),
    ];
    let (mut cases, mut controls) = (Cases::default(), Cases::default());
    for (address, option) in &options {
        cases.eperm(format!("fire(SOCK_DGRAM, '{address}', 7000, {option})"));
        cases.gives(format!("tcp('{address}', 7000, options=[{option}])"), "cut");
        for kind in ["SOCK_DGRAM", "SOCK_STREAM"] {
            controls.ok(format!("fire({kind}, '{address}', 7000, {option})"));
        }
    }
    let open = ranges(&allowed, "tcp", 7000) + &ranges(&allowed, "udp", 7000);
    let job = Attached::new(&lab, &format!("version = 1\n{open}"));
    cases.check_in(job.command(&PROBE)).success();
    tap.assert_nothing_to(&[allowed, hops].concat());
    job.finish().assert_count(json!({"event": "deny", "reason": "protocol"}), 10);

    controls.control(&lab);
    assert!(hops.iter().all(|&hop| tap.to(&[hop]).len() >= 2) && tap.to(&allowed).len() >= 6);
}

#[test]
fn io_uring_gets_the_same_verdicts() {
    let lab = Lab::new();
    build_client(&lab);
    let (allowed, other) = (lab.fresh_addresses(), lab.fresh_addresses());
    lab.tcp_witness(lab.outside(), &[allowed, other].concat(), 7000);
    lab.udp_witness(lab.outside(), &[allowed, other].concat(), 7000);
    let tap = lab.tap();
    let each = |[v4, v6]: [_; 2]| {
        format!("for a in {v4} {v6}; do ./client $a 7000 ring-tcp; ./client $a 7000 ring-udp; done")
    };
    let policy = format!("version = 1\n{}{}", ranges(&allowed, "tcp", 7000), ranges(&allowed, "udp", 7000));
    assert_eq!(lab.run(&policy).sh(&each(other)).stdout, "no io_uring\n".repeat(4));

    let job = Attached::new(&lab, &policy);
    let outcome = job.command(&["sh", "-c", &format!("{}; {}", each(allowed), each(other))]).outcome();
    assert_eq!(outcome.stdout, "ok\n".repeat(4) + &"Operation not permitted\n".repeat(4));
    tap.assert_nothing_to(&other);
    job.finish().assert_count(json!({"event": "deny"}), 4);
    assert_eq!(lab.node().sh(&each(other)).stdout, "ok\n".repeat(4));
}
