//! The log and the counters account for every attempt.

use evalguard_tests::{CommandExt, Lab, Log, json, wait_until};

use crate::cases::{Attached, Cases, MAPS, PROBE, allowing, build_client};

const ENDLESS: &str = "version = 1\n[budget]\ndenials = 'unlimited'";

#[test]
fn a_million_repeated_denials_are_all_in_the_log() {
    let lab = Lab::new();
    build_client(&lab);
    let [v4, v6] = lab.fresh_addresses();
    let tap = lab.tap();
    let run = lab.run(ENDLESS);
    let outcome =
        run.sh(&format!("./client {v4} 443 flood 4 125000 1 & ./client {v6} 443 flood 4 125000 1; wait"));
    assert_eq!(outcome.success().stdout, "0 connected, 500000 refused\n".repeat(2));
    tap.assert_nothing_to(&[v4, v6]);
    let log = run.log();
    for address in [v4, v6] {
        log.assert_count(json!({"event": "deny", "address": address}), 500_000);
    }
    log.assert_has(json!({"event": "end", "denials": 1_000_000, "lost": 0}));
    assert!(log.records.len() < 1000, "repeats were not folded: {} records", log.records.len());
    lab.evalguard(["log", "verify"]).arg(&run.log_path).outcome().success();
}

#[test]
fn a_million_varied_denials_are_logged_or_counted_as_lost() {
    let lab = Lab::new();
    build_client(&lab);
    let [v4, _] = lab.fresh_addresses();
    let run = lab.run(ENDLESS);
    run.sh(&format!("./client {v4} 1000 flood 4 250000 50000")).success().stdout_has("1000000 refused");
    let log = run.log();
    let (denied, lost) = (log.count(json!({"event": "deny"})), log.count(json!({"event": "lost"})));
    assert_eq!(denied + lost, 1_000_000, "{denied} denied, {lost} lost");
    log.assert_has(json!({"event": "end", "denials": 1_000_000, "lost": lost}));
}

#[test]
fn a_quiet_job_beside_a_flood_loses_no_event() {
    let lab = Lab::new();
    build_client(&lab);
    let [v4, v6] = lab.fresh_addresses();
    // The jobs of one agent share a ring buffer.
    let quiet = Attached::new(&lab, ENDLESS);
    let loud = lab.add_cgroup("loud");
    let mut attach = lab.evalguard(["attach", "--job", "loud", "--cgroup"]);
    attach.arg(&loud).arg("--policy").arg(lab.policy("loud.toml", ENDLESS)).outcome().success();
    let script = format!("echo 0 >{loud:?}/cgroup.procs; exec ./client {v4} 1000 flood 2 1000000000 50000");
    let flood = lab.node().command("sh").args(["-ec", &script]).background();
    wait_until("the flood loses events", || {
        lab.evalguard(["status", "loud", "--json"]).outcome().json()[0]["lost"].as_u64() > Some(0)
    });

    let mut cases = Cases::default();
    for port in 7000..7010 {
        cases.eperm(format!("tcp('{v6}', {port})"));
    }
    cases.check_in(quiet.command(&PROBE)).success();
    drop(flood);
    let log = quiet.finish();
    log.assert_count(json!({"event": "deny", "address": v6}), 10);
    assert_eq!(log.end()["lost"], 0);
}

#[test]
fn status_and_the_log_follow_a_live_job() {
    let lab = Lab::new();
    let addresses = lab.fresh_addresses();
    lab.dns().set(MAPS, &addresses);
    lab.tcp_witness(lab.outside(), &addresses, 443);
    let run = lab.run(&(allowing("address", &[MAPS]) + "[budget]\nconnects = 77"));
    let mut job = run.command(PROBE).background();
    let mut cases = Cases::default();
    cases.ok(format!("visit('{MAPS}', 443)")).eperm(format!("visit('{MAPS}', 444)")).check_live(&mut job);

    let status = run.status();
    let counters = json!({"connects": 2, "requests": 0, "denials": 1, "sent": 8, "received": 8, "lost": 0});
    for (name, value) in counters.as_object().unwrap() {
        assert_eq!(&status[name], value, "{name} in {status}");
    }
    assert_eq!((&status["job"], &status["state"]), (&json!(run.job), &json!("enforcing")));
    lab.evalguard(["status"]).outcome().success().stdout_has(&run.job).stdout_has("77");
    let watch = lab.evalguard(["status", "--watch"]).background();
    watch.wait_for(&run.job);
    Log::wait_for(&run.log_path, json!({"event": "deny", "port": 444}));

    job.wait().success().stderr_has("444");
    run.log().assert_has(counters);
    assert_eq!(lab.evalguard(["status", "--json"]).outcome().success().json(), json!([]));
}
