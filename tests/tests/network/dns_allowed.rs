//! Look-ups of listed names work as they would with no guard.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use evalguard_tests::address::{ROUTER_V4, ROUTER_V6, ip};
use evalguard_tests::dns::{Answer, Query, ResponseCode};
use evalguard_tests::{CommandExt, Lab, json, wait_until};

use crate::cases::{Attached, Cases, MAPS, PROBE, allowing, start_agent};

/// One of 131,072 pairs of addresses that the outside holds.
fn pool(number: u32) -> [IpAddr; 2] {
    let v6 = u128::from(Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 0)) + u128::from(number);
    [Ipv4Addr::from(u32::from(Ipv4Addr::new(198, 18, 0, 1)) + number).into(), Ipv6Addr::from(v6).into()]
}

fn lab_with_echo() -> Lab {
    let lab = Lab::new();
    lab.tcp_witness(lab.outside(), &[ip("::")], 443);
    lab
}

#[test]
fn an_address_stays_granted_after_its_time_to_live() {
    let lab = lab_with_echo();
    lab.dns().answer(MAPS, Answer::Addresses(pool(1).to_vec(), 1));
    let mut job = lab.run(&allowing("address", &[MAPS])).command(PROBE).background();
    Cases::default().ok(format!("visit('{MAPS}', 443)")).check_live(&mut job);
    lab.dns().answer(MAPS, Answer::Addresses(pool(2).to_vec(), 1));
    let mut cases = Cases::default();
    cases.ok(format!("until('{} {}', \"lookup('{MAPS}')\")", pool(2)[0], pool(2)[1]));
    for address in [pool(1), pool(2)].concat() {
        cases.ok(format!("tcp('{address}', 443)"));
    }
    cases.check_live(&mut job);
}

#[test]
fn a_new_address_on_every_query_is_granted_before_it_is_given() {
    let lab = lab_with_echo();
    let mut numbers = 0..;
    lab.dns().script(MAPS, move |_| Answer::Addresses(pool(numbers.next().unwrap()).to_vec(), 0));
    let mut cases = Cases::default();
    for _ in 0..500 {
        cases.ok(format!("visit('{MAPS}', 443)"));
    }
    let log = cases.check(&lab.run(&allowing("address", &[MAPS])));
    assert!(lab.dns().queries().len() >= 500, "answers with no time to live were cached");
    log.assert_count(json!({"event": "allow", "host": MAPS, "protocol": "tcp"}), 1000);
    log.assert_lacks(json!({"event": "deny"}));
}

#[test]
fn past_its_quota_a_job_keeps_its_addresses_and_others_are_untouched() {
    let lab = lab_with_echo();
    let mut starts = (0..).step_by(16);
    lab.dns().script(MAPS, move |_| {
        let start = starts.next().unwrap();
        Answer::Addresses((start..start + 16).flat_map(pool).collect(), 0)
    });
    let ports: Vec<_> = (443..443 + 32).collect();
    let policy = format!("version = 1\n[[host]]\nname = '{MAPS}'\ncheck = 'address'\nports = {ports:?}");
    let run = lab.run(&policy);
    let mut job = run.command(PROBE).background();
    let query = format!("ask('{ROUTER_V4}', question('{MAPS}'))");
    let mut cases = Cases::default();
    cases.ok(format!("(first := addresses('{MAPS}'))"));
    // Each answer takes 512 of the 65,536 grants.
    cases.gives(format!("str({{{query} for _ in range(115)}})"), "{'NOERROR 16'}");
    cases.gives(format!("[{query} for _ in range(15)][-1]"), "SERVFAIL 0");
    cases.ok("[tcp(address, 443) for address in first]").check_live(&mut job);

    Cases::default().ok(format!("visit('{MAPS}', 443)")).check(&lab.run(&policy));
    job.wait().success();
    run.log().assert_has(json!({"event": "deny", "host": MAPS, "reason": "budget"}));
}

#[test]
fn aliases_are_followed_and_their_targets_stay_unlisted() {
    let lab = lab_with_echo();
    lab.dns().answer(MAPS, Answer::Alias("a.cdn.example".into()));
    lab.dns().answer("a.cdn.example", Answer::BareAlias("b.cdn.example".into()));
    lab.dns().set("b.cdn.example", &pool(1));
    lab.dns().answer("loop.example.net", Answer::BareAlias("loop.example.net".into()));
    let mut cases = Cases::default();
    cases.ok(format!("visit('{MAPS}', 443)"));
    cases.gives(format!("ask('{ROUTER_V4}', question('{MAPS}'))"), "NOERROR 1");
    cases.gives("lookup('a.cdn.example')", "no such name").gives("lookup('b.cdn.example')", "no such name");
    cases.gives(format!("ask('{ROUTER_V4}', question('loop.example.net'))[-1]"), "0");
    let log = cases.check(&lab.run(&allowing("address", &[MAPS, "loop.example.net"])));
    log.assert_count(json!({"event": "allow", "host": MAPS, "protocol": "tcp"}), 2);
}

#[test]
fn any_spelling_transport_and_server_gets_the_answer() {
    let lab = lab_with_echo();
    lab.dns().set(MAPS, &pool(1));
    let mut cases = Cases::default();
    cases.ok("visit('MAPS.Example.NET', 443)").ok("visit('maps.example.net.', 443)");
    for server in
        [ROUTER_V4, ROUTER_V6, ip("127.0.0.11"), ip("127.0.0.53"), ip("::1"), ip("::ffff:10.77.0.1")]
    {
        for over_tcp in ["False", "True"] {
            for (kind, answers) in [("A", 1), ("AAAA", 1), ("HTTPS", 0), ("SVCB", 0), ("TXT", 0)] {
                let query = format!("ask('{server}', question('mApS.example.net', '{kind}'), {over_tcp})");
                cases.gives(query, format!("NOERROR {answers}"));
            }
        }
    }
    cases
        .check(&lab.run(&allowing("address", &["Maps.Example.Net."])))
        .assert_lacks(json!({"event": "deny"}));
}

#[test]
fn a_search_list_costs_no_denials() {
    let lab = lab_with_echo();
    lab.dns().set(MAPS, &pool(1));
    let search = "search jobs.svc.cluster.local svc.cluster.local cluster.local\noptions ndots:5";
    lab.node().write("/etc/resolv.conf", format!("nameserver {ROUTER_V6}\n{search}\n"));
    let mut cases = Cases::default();
    cases.ok(format!("visit('{MAPS}', 443)")).gives("lookup('other.example.org')", "no such name");
    cases.gives(format!("lookup('{MAPS}.secret.example.')"), "no such name");
    let log = cases.check(&lab.run(&allowing("address", &[MAPS])));
    assert_eq!(lab.dns().names_asked(), [MAPS]);
    log.assert_count(json!({"event": "deny", "host": "other.example.org"}), 1);
    log.assert_count(json!({"event": "deny", "host": "maps.example.net.secret.example"}), 1);
    log.assert_count(json!({"event": "deny"}), 2);
}

#[test]
fn large_answers_arrive_whole() {
    let lab = lab_with_echo();
    lab.dns().set(MAPS, &(0..300).flat_map(pool).collect::<Vec<_>>());
    lab.dns().set("docs.example.net", &(300..340).flat_map(pool).collect::<Vec<_>>());
    let mut cases = Cases::default();
    for server in [ROUTER_V4, ROUTER_V6] {
        cases.gives(format!("ask('{server}', question('docs.example.net'))"), "NOERROR truncated");
        cases.gives(format!("ask('{server}', question('docs.example.net', edns=b''))"), "NOERROR 40");
        cases.gives(format!("ask('{server}', question('{MAPS}', 'AAAA', edns=b''))"), "NOERROR truncated");
        cases.gives(format!("ask('{server}', question('{MAPS}', 'AAAA'), True)"), "NOERROR 300");
    }
    cases.gives(format!("str(len(addresses('{MAPS}')))"), "600").ok(format!("visit('{MAPS}', 443)"));
    cases.check(&lab.run(&allowing("address", &[MAPS, "docs.example.net"])));
    assert!(lab.dns().queries().iter().any(|query| query.over_tcp));
}

#[test]
fn a_node_without_ipv6_does_not_stall() {
    let lab = Lab::new();
    let maps = lab.host(MAPS);
    lab.node().sysctl("ipv6/conf/all/disable_ipv6", "1");
    for check in ["name", "request"] {
        let run = lab.run(&allowing(check, &[MAPS]));
        run.sh(&format!("curl -sS https://{MAPS}/")).success().stdout_has("hello");
        run.log().assert_lacks(json!({"event": "deny"}));
    }
    assert_eq!(maps.requests().len(), 2);
}

#[test]
fn dead_names_do_not_stop_the_rest() {
    let lab = lab_with_echo();
    lab.dns().set(MAPS, &pool(1));
    lab.dns().answer("broken.example.net", Answer::Error(ResponseCode::ServFail));
    lab.dns().answer("silent.example.net", Answer::Silence);
    let hosts = ["gone.example.net", "broken.example.net", "silent.example.net", MAPS];
    let mut cases = Cases::default();
    cases.ok(format!("visit('{MAPS}', 443)")).eperm(format!("tcp('{}', 443)", pool(2)[0]));
    cases
        .gives("lookup('gone.example.net')", "no such name")
        .gives("lookup('broken.example.net')", "try again");
    let log = cases.check(&lab.run(&allowing("address", &hosts)));
    log.assert_has(json!({"event": "notice", "host": "gone.example.net"}));
    log.assert_count(json!({"event": "deny"}), 1);
}

#[test]
fn a_client_that_asks_no_name_server_still_connects() {
    let lab = lab_with_echo();
    lab.dns().set(MAPS, &pool(1));
    let [v4, v6] = pool(2);
    lab.node().write("/etc/hosts", format!("{v4} docs.example.net\n{v6} docs.example.net\n"));
    let mut cases = Cases::default();
    for address in pool(1) {
        cases.ok(format!("tcp('{address}', 443)"));
    }
    cases
        .ok("visit('docs.example.net', 443)")
        .check(&lab.run(&allowing("address", &[MAPS, "docs.example.net"])));
}

#[test]
fn a_resolver_on_the_node_serves_evalguard_and_not_the_job() {
    let lab = lab_with_echo();
    let local = lab.add_dns(lab.node(), &[ip("127.0.0.53")]);
    local.set(MAPS, &pool(1));
    local.set("other.example.org", &pool(2));
    lab.node().write("/etc/resolv.conf", "nameserver 127.0.0.53\noptions edns0 trust-ad\nsearch .\n");
    let mut cases = Cases::default();
    cases.ok(format!("visit('{MAPS}', 443)")).gives("visit('other.example.org', 443)", "no such name");
    cases.check(&lab.run(&allowing("address", &[MAPS])));
    assert_eq!(local.names_asked(), [MAPS]);
    cases.control(&lab);
}

#[test]
fn name_servers_are_asked_in_order_and_in_their_zone() {
    let lab = lab_with_echo();
    let first = lab.add_dns(lab.node(), &[ip("127.0.0.53")]);
    first.set(MAPS, &pool(1));
    let visit = |servers: [&str; 2]| {
        lab.node().write("/etc/resolv.conf", servers.map(|server| format!("nameserver {server}\n")).concat());
        Cases::default().ok(format!("visit('{MAPS}', 443)")).check(&lab.run(&allowing("address", &[MAPS])));
    };
    visit(["127.0.0.53", &ROUTER_V4.to_string()]);
    assert!(lab.dns().queries().is_empty());

    // Nothing listens at the first, and the second is reached only by its link's name.
    let nft = "nft 'add table ip6 nat; add chain ip6 nat in { type nat hook prerouting priority -100; }; \
        add rule ip6 nat in ip6 daddr fe80::53 udp dport 53 dnat to ";
    let link = "$(ip -o link show type veth | grep -o 'lab[0-9]*' | head -n1)";
    lab.outside().sh(&format!("ip address add fe80::53/64 dev {link} nodad && {nft}{ROUTER_V6}'")).success();
    lab.node().sh("ip address add fe80::2/64 dev eth0 nodad").success();
    lab.dns().set(MAPS, &pool(2));
    visit(["127.0.0.54", "fe80::53%eth0"]);
    assert_eq!(lab.dns().names_asked(), [MAPS]);
}

#[test]
fn the_options_of_resolv_conf_hold_toward_the_name_server() {
    for (options, over_tcp, edns) in
        [("ndots:1", false, false), ("edns0", false, true), ("use-vc", true, false)]
    {
        let lab = lab_with_echo();
        lab.dns().set(MAPS, &pool(1));
        lab.node().write("/etc/resolv.conf", format!("nameserver {ROUTER_V4}\noptions {options}\n"));
        Cases::default().ok(format!("visit('{MAPS}', 443)")).check(&lab.run(&allowing("address", &[MAPS])));
        let queries = lab.dns().queries();
        // The header ends with the number of additional records.
        let as_set = |query: &Query| (query.over_tcp, query.bytes[11]) == (over_tcp, edns.into());
        assert!(!queries.is_empty() && queries.iter().all(as_set), "{options}: {queries:?}");
    }
}

#[test]
fn an_answer_is_kept_for_its_time_to_live() {
    let lab = lab_with_echo();
    lab.dns().answer(MAPS, Answer::Addresses(pool(1).into(), 300));
    lab.dns().answer("brief.example.net", Answer::Addresses(pool(2).into(), 0));
    let mut cases = Cases::default();
    for name in [MAPS, "brief.example.net"].repeat(5) {
        cases.gives(format!("ask('{ROUTER_V4}', question('{name}'))"), "NOERROR 1");
    }
    cases.check(&lab.run(&allowing("address", &[MAPS, "brief.example.net"])));
    let asked = |name| lab.dns().queries().iter().filter(|query| query.name == name).count();
    // Both families of each are looked up before the job starts.
    assert_eq!((asked(MAPS), asked("brief.example.net")), (2, 7));
}

#[test]
fn a_slow_name_holds_up_no_later_query_on_its_connection() {
    let lab = lab_with_echo();
    lab.dns().set(MAPS, &pool(1));
    lab.dns().answer("silent.example.net", Answer::Silence);
    let attempt = format!("first_answered('{ROUTER_V4}', 'silent.example.net', '{MAPS}')");
    Cases::default()
        .gives(attempt, MAPS)
        .check(&lab.run(&allowing("address", &[MAPS, "silent.example.net"])));
}

#[test]
fn look_ups_return_with_a_restarted_agent() {
    let lab = lab_with_echo();
    lab.dns().set(MAPS, &pool(1));
    let mut job = Attached::new(&lab, &allowing("address", &[MAPS]));
    let mut probe = job.command(&PROBE).background();
    Cases::default().ok(format!("visit('{MAPS}', 443)")).check_live(&mut probe);

    job.agent.signal(libc::SIGKILL);
    wait_until("the agent is dead", || !job.agent.is_running());
    let mut cases = Cases::default();
    cases.ok(format!("tcp('{}', 443)", pool(1)[0])).eperm(format!("tcp('{}', 443)", pool(2)[0]));
    cases.eperm(format!("ask('{ROUTER_V4}', question('other.example.org'))")).check_live(&mut probe);
    assert_eq!(lab.dns().names_asked(), [MAPS]);

    lab.dns().set(MAPS, &pool(3));
    job.agent = start_agent(&lab);
    Cases::default().ok(format!("visit('{MAPS}', 443)")).check_live(&mut probe);
    assert_eq!(job.finish().end()["connects"], 5);
}
