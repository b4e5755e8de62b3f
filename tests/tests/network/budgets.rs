//! A budget of N admits exactly N, and then trips the job.

use std::fs;
use std::net::IpAddr;

use evalguard_tests::address::NODE_V4;
use evalguard_tests::hello::Hello;
use evalguard_tests::{CommandExt, Lab, Log, Witness, json, wait_until};

use crate::cases::{Cases, MAPS, PROBE, STAGING, allowing, build_client, ranges};

const TRIPPED: i32 = 124;

fn lab_with_maps() -> (Lab, [IpAddr; 2], Witness) {
    let lab = Lab::new();
    let addresses = lab.fresh_addresses();
    lab.dns().set(MAPS, &addresses);
    let witness = lab.tcp_witness(lab.outside(), &addresses, 443);
    (lab, addresses, witness)
}

fn budget(lines: &str) -> String {
    format!("{}[budget]\n{lines}\n", allowing("address", &[MAPS]))
}

#[test]
fn sixty_four_threads_make_exactly_a_hundred_connections() {
    for family in 0..2 {
        let (lab, addresses, witness) = lab_with_maps();
        build_client(&lab);
        let run = lab.run(&budget("connects = 100"));
        let outcome = run.sh(&format!("./client {} 443 flood 64 10 1", addresses[family]));
        outcome.exits(TRIPPED).stdout_has("100 connected, 540 refused");
        wait_until("the server has accepted them", || witness.count() >= 100);
        assert_eq!(witness.count(), 100);
        let log = run.log();
        log.assert_count(json!({"event": "allow", "protocol": "tcp"}), 100);
        log.assert_count(json!({"event": "deny", "reason": "budget"}), 540);
        log.assert_count(json!({"event": "trip", "budget": "connects", "limit": 100}), 1);
        assert_eq!(log.end()["connects"], 100);
    }
}

#[test]
fn reaching_a_budget_does_not_trip_it() {
    let (lab, [v4, _], _) = lab_with_maps();
    let mut cases = Cases::default();
    cases.ok("serve('::', 8000)").ok("tcp('::1', 8000)").eperm(format!("tcp('{v4}', 444)"));
    cases.ok(format!("visit('{MAPS}', 443, bytes(50_000))"));
    let log = cases.check(&lab.run(&budget("connects = 2\ndenials = 1\nsent = '100KB'\nreceived = '100KB'")));
    log.assert_lacks(json!({"event": "trip"}));
    log.assert_has(
        json!({"event": "end", "connects": 2, "denials": 1, "sent": 100_000, "received": 100_000}),
    );
}

#[test]
fn a_refused_hello_is_not_a_connect() {
    let (lab, ..) = lab_with_maps();
    let [good, bad] = [MAPS, STAGING].map(|name| hex::encode(Hello::to(name).record()));
    let mut cases = Cases::default();
    for _ in 0..5 {
        cases.gives(format!("visit('{MAPS}', 443, '{bad}')"), "cut");
    }
    cases.ok(format!("visit('{MAPS}', 443, '{good}')"));
    let log = cases.check(&lab.run(&(allowing("name", &[MAPS]) + "[budget]\nconnects = 2")));
    log.assert_has(json!({"event": "end", "connects": 2, "denials": 5}));
}

#[test]
fn block_admits_nothing_new_and_then_cuts_what_is_open() {
    let (lab, [v4, v6], witness) = lab_with_maps();
    let mut cases = Cases::default();
    cases.ok(format!("(held := [connect('{v4}', 443), connect('{v6}', 443)])")).ok("list(map(echo, held))");
    cases.eperm(format!("tcp('{v4}', 443)")).eperm(format!("tcp('{v6}', 443)"));
    cases.gives("held[0].recv(1)", "cut").gives("held[1].recv(1)", "cut");
    cases.ok("serve('::', 8000)").ok("tcp('::1', 8000)");
    let run = lab.run(&budget("connects = 2"));
    cases.check_in(run.command(PROBE)).exits(TRIPPED).stderr_has("connects");
    assert_eq!(witness.count(), 2);
    run.log().assert_has(json!({"event": "trip", "budget": "connects", "limit": 2, "action": "block"}));
}

#[test]
fn bytes_each_way_are_cut_at_their_budget() {
    for direction in ["sent", "received"] {
        for family in 0..2 {
            let (lab, addresses, witness) = lab_with_maps();
            let mut cases = Cases::default();
            cases.ok(format!("(held := connect('{}', 443))", addresses[family]));
            cases.ok("[echo(held, bytes(10_000)) for _ in range(100)]").gives("echo(held, b'x')", "cut");
            cases.eperm(format!("tcp('{}', 443)", addresses[family]));
            let run = lab.run(&budget(&format!("{direction} = '1MB'")));
            cases.check_in(run.command(PROBE)).exits(TRIPPED);
            assert_eq!(witness.received()[0].len(), 1_000_000 + usize::from(direction == "received"));
            run.log().assert_has(json!({"event": "trip", "budget": direction, "limit": 1_000_000}));
            assert_eq!(run.log().end()[direction], 1_000_000);
        }
    }
}

#[test]
fn denials_of_every_kind_share_a_budget() {
    let (lab, [v4, v6], witness) = lab_with_maps();
    let mut cases = Cases::default();
    cases.eperm(format!("tcp('{v4}', 444)")).eperm(format!("udp('{v6}', 444)"));
    cases.gives("lookup('other.example.org')", "no such name").ok(format!("tcp('{v4}', 443)"));
    cases.eperm(format!("tcp('{v6}', 444)")).eperm(format!("tcp('{v4}', 443)"));
    let run = lab.run(&budget("denials = 3"));
    cases.check_in(run.command(PROBE)).exits(TRIPPED);
    assert_eq!(witness.count(), 1);
    run.log().assert_has(json!({"event": "trip", "budget": "denials", "limit": 3}));
}

#[test]
fn duration_trips_a_job_that_does_nothing() {
    let (lab, [v4, _], witness) = lab_with_maps();
    let run = lab.run(&budget("duration = '1s'"));
    let mut job = run.command(PROBE).background();
    Log::wait_for(&run.log_path, json!({"event": "trip", "budget": "duration", "limit": 1}));
    Cases::default().eperm(format!("tcp('{v4}', 443)")).check_live(&mut job);
    job.wait().exits(TRIPPED);
    witness.assert_untouched();
}

#[test]
fn kill_ends_every_process() {
    let (lab, [v4, _], _) = lab_with_maps();
    let run = lab.run(&budget("denials = 0\non_trip = 'kill'"));
    let script = format!("trap '' TERM; setsid sleep 1000 & curl -s {v4}:444; sleep 1000; echo survived");
    run.sh(&script).exits(TRIPPED).never_says("survived");
    run.log().assert_has(json!({"event": "trip", "action": "kill"}));
    assert_eq!(
        lab.node()
            .sh(&format!("find {:?} -name cgroup.procs -exec grep -l . {{}} +", lab.cgroup()))
            .stdout
            .lines()
            .count(),
        1
    );
}

#[test]
fn freeze_keeps_the_job_for_inspection() {
    let (lab, [v4, _], _) = lab_with_maps();
    let run = lab.run(&budget("denials = 0\non_trip = 'freeze'"));
    let mut job = run.command(["sh", "-c", &format!("curl -s {v4}:444; sleep 1000")]).background();
    Log::wait_for(&run.log_path, json!({"event": "trip", "action": "freeze"}));
    let status = run.status();
    assert_eq!(status["state"], "tripped");
    let events = format!("{}/cgroup.events", status["cgroup"].as_str().unwrap());
    wait_until("the job is frozen", || {
        fs::read_to_string(&events).unwrap().contains("populated 1\nfrozen 1")
    });
    assert!(job.is_running());
    job.signal(libc::SIGTERM);
    job.wait().exits(TRIPPED);
    run.log().end();
}

#[test]
fn jobs_of_one_run_share_its_budget() {
    let (lab, [v4, v6], witness) = lab_with_maps();
    let policy = allowing("address", &[MAPS]) + "[run_budget]\nconnects = 3";
    let [first, second, stranger] = ["a", "a", "b"].map(|id| lab.run(&policy).options(["--run", id]));
    let mut job = first.command(PROBE).background();
    Cases::default().ok(format!("visit('{MAPS}', 443)")).check_live(&mut job);
    let mut cases = Cases::default();
    cases.ok(format!("tcp('{v4}', 443)")).eperm(format!("tcp('{v6}', 443)"));
    cases.check_in(second.command(PROBE)).exits(TRIPPED);
    Cases::default().eperm(format!("tcp('{v4}', 443)")).check_live(&mut job);
    job.wait().exits(TRIPPED);
    assert_eq!(witness.count(), 3);
    first.log().assert_has(json!({"event": "trip", "budget": "connects", "run": true}));
    Cases::default().ok(format!("visit('{MAPS}', 443)")).check(&stranger);
}

#[test]
fn a_stray_segment_costs_no_more_than_its_own_bytes() {
    let lab = Lab::new();
    let [address, _] = lab.fresh_addresses();
    let server = lab
        .outside()
        .command("python3")
        .args(["-c", include_str!("stray.py"), &address.to_string()])
        .background();
    server.wait_for("listening");
    let run = lab.run(&format!("version = 1\n{}", ranges(&[address], "tcp", 7000)));
    let log = Cases::default().ok(format!("tcp('{address}', 7000)")).check(&run);
    // Two of the four lie ahead of the stream, and two behind it.
    log.assert_has(json!({"event": "end", "received": 24}));
}

#[test]
fn bytes_that_arrive_before_the_accept_are_counted() {
    let lab = Lab::new();
    let run = lab.run("version = 1\n[network]\nlisten = [8000]");
    let mut job = run.command(PROBE).background();
    Cases::default()
        .ok("serve('::', 8000, options=[(IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 60)])")
        .check_live(&mut job);
    let mut visitor = lab.outside().command(PROBE[0]);
    visitor.args(&PROBE[1..]);
    Cases::default().ok(format!("tcp('{NODE_V4}', 8000)")).check_in(visitor);
    job.wait().success();
    run.log().assert_has(json!({"event": "end", "received": 4, "sent": 4}));
}
