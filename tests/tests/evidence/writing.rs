//! How a log is written: while the job runs, across a crash, and on a full disk.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use evalguard_tests::{CommandExt, Lab, Log, json, wait_until};

use crate::scribe::hash;
use crate::{MAPS, NOBODY, as_nobody, report_on, sh, verify};

const TRY_AND_WAIT: [&str; 3] = ["sh", "-c", "curl -s https://other.example.org; read line"];

#[test]
fn records_are_chained_and_signed_while_the_job_runs() {
    let lab = Lab::new();
    let run = lab.run(MAPS);
    let mut job = run.command(TRY_AND_WAIT).background();
    Log::wait_for(&run.log_path, json!({"event": "deny", "host": "other.example.org"}));
    Log::wait_for(&run.log_path, json!({"event": "checkpoint"}));
    verify(&lab, &run.log_path).exits(3).stdout_has("not closed").never_says("vouches");
    assert_eq!(report_on(&lab, &run.log_path)["verdict"], "evidence-incomplete");
    job.send("\n");
    job.wait().success().stderr_has("denied look up other.example.org");

    let log = run.log();
    assert_eq!((&log.records[0]["event"], &log.records[0]["format"]), (&json!("start"), &json!(1)));
    for (seq, (record, before)) in log.records.iter().skip(1).zip(log.text.lines()).enumerate() {
        assert_eq!((&record["seq"], &record["prev"]), (&json!(seq + 1), &json!(hash(before.as_bytes()))));
        assert_eq!(record["job"], run.job);
    }
    verify(&lab, &run.log_path).success();
    let mode = |name: &str| fs::metadata(lab.state_dir().join(name)).unwrap().mode() & 0o777;
    assert_eq!([mode("keys"), mode("keys/log.key"), mode("log.pub")], [0o700, 0o600, 0o644]);
}

#[test]
fn no_file_is_overwritten_and_no_link_followed() {
    let lab = Lab::new();
    let (run, precious) = (lab.run(MAPS), lab.write("precious", "kept"));
    symlink(&precious, &run.log_path).unwrap();
    run.sh("echo ran").exits(125).stderr_has("never overwritten").never_says("ran\n");
    fs::rename(&precious, lab.dir().join("moved")).unwrap();
    run.sh("true").exits(125);
    assert!(!precious.exists());
}

#[test]
fn the_caller_reads_the_log_and_cannot_change_it() {
    let lab = Lab::new();
    let mut run = lab.evalguard(["run", "--job", "mine", "--", "true"]);
    run.envs([
        ("SUDO_UID", NOBODY.to_string()),
        ("SUDO_GID", NOBODY.to_string()),
        ("SUDO_USER", "nobody".into()),
    ]);
    run.outcome().success();
    let (state, log) = (lab.state_dir(), lab.state_dir().join("logs/mine.jsonl"));
    as_nobody(&lab, &format!("EVALGUARD_STATE_DIR={} evalguard log verify mine", state.display())).success();
    as_nobody(&lab, &format!("chmod u+w {0} || echo >>{0}", log.display())).failure();
    lab.node().command_as(4242, "cat").arg(&log).outcome().failure().stderr_has("Permission denied");

    // The caller cannot list the logs, and still gets the latest of an id that was used twice.
    run.outcome().success();
    as_nobody(&lab, &format!("EVALGUARD_STATE_DIR={} evalguard log verify mine", state.display()))
        .success()
        .stdout_has("mine@2");
    let jobs =
        sh(&lab, &format!("evalguard report --json {}/logs", state.display())).success().json()["jobs"]
            .take();
    assert_eq!(jobs.as_array().unwrap().len(), 2);
}

#[test]
fn a_supplied_key_signs_and_earlier_logs_still_verify() {
    let lab = Lab::new();
    evalguard_tests::require("openssl", "openssl");
    sh(&lab, "evalguard run --job before -- true && openssl genpkey -algorithm ed25519 -out ../site.key")
        .success();
    sh(&lab, "EVALGUARD_LOG_KEY=../site.key evalguard run --job after -- true").success();
    sh(
        &lab,
        "openssl pkey -in ../site.key -pubout -out site.pub && evalguard log verify after --key site.pub",
    )
    .success();
    sh(&lab, "evalguard log verify before --key site.pub").exits(1);
    sh(&lab, "evalguard log verify before after").success();
    let locked = format!("flock -o ../state/log.pub {} run -- true", evalguard_tests::binary().display());
    sh(&lab, &locked).success();
    sh(&lab, "chmod a+r ../site.key; EVALGUARD_LOG_KEY=../site.key evalguard run -- true")
        .exits(125)
        .stderr_has("chmod");
}

/// Kills a `run` that has logged a denial, changes its log, and lets the next start take it up.
fn crash(lab: &Lab, change: impl FnOnce(String) -> String) -> std::path::PathBuf {
    let run = lab.run(MAPS);
    let job = run.command(TRY_AND_WAIT).background();
    Log::wait_for(&run.log_path, json!({"event": "deny"}));
    Log::wait_for(&run.log_path, json!({"event": "checkpoint"}));
    job.signal(libc::SIGKILL);
    job.wait();
    fs::write(&run.log_path, change(run.log().text)).unwrap();
    lab.run(MAPS).sh("true").success();
    run.log_path
}

#[test]
fn a_write_torn_by_a_crash_is_reported_and_costs_no_record() {
    let lab = Lab::new();
    let log = crash(&lab, |text| text + "{\"seq\":9,\"time\":\"20");
    verify(&lab, &log).success().stdout_has("a write was torn");
    let report = report_on(&lab, &log);
    assert_eq!(report["verdict"], "evidence-incomplete");
    assert_eq!(report["denials"][0]["host"], "other.example.org");
}

#[test]
fn an_edit_made_after_a_crash_is_not_signed_over() {
    let lab = Lab::new();
    let log = crash(&lab, |text| text.replace("other.example.org", "maps.example.net"));
    verify(&lab, &log).exits(1);
    Log::read(&log).assert_lacks(json!({"event": "end"}));
}

#[test]
fn a_full_disk_trips_the_job_and_loses_nothing() {
    let lab = Lab::new();
    sh(&lab, "mkdir /run/small && mount -t tmpfs -o size=256k tmpfs /run/small").success();
    let script = "import socket, sys
print('ready'); input()
for n in range(100):
    try: socket.getaddrinfo(f'host-{n}.example.org', 443, socket.AF_INET)
    except OSError: pass
input()";
    let mut run =
        lab.evalguard(["run", "--job", "full", "--log", "/run/small/log", "--", "python3", "-uc", script]);
    let mut job = run.background();
    job.wait_for("ready");
    sh(&lab, "cat /dev/zero >/run/small/filler").failure();
    job.send("\n");
    wait_until("the job trips", || sh(&lab, "evalguard status full --json").json()[0]["state"] == "tripped");
    sh(&lab, "evalguard log verify /run/small/log").exits(3);
    sh(&lab, "rm /run/small/filler").success();
    wait_until("the log recovers", || {
        sh(&lab, "grep -q '\"trip\"' /run/small/log && echo yes").stdout == "yes\n"
    });
    job.send("\n");
    job.wait().exits(124);

    sh(&lab, "cp /run/small/log full.jsonl; evalguard log verify full.jsonl").success();
    let log = Log::read(lab.work_dir().join("full.jsonl"));
    log.assert_has(json!({"event": "trip", "budget": "log"}));
    log.assert_count(json!({"event": "deny"}), 100);
}
