//! Flags, exit statuses, pipes and signals.

use std::fs;

use evalguard_tests::{CommandExt, Lab, json, wait_until};

use crate::{EMPTY, MAPS, job_cgroups};

#[test]
fn the_main_job_runs_and_all_else_is_refused() {
    let lab = Lab::new();
    let (_maps, other) = (lab.host("maps.example.net"), lab.host("other.example.net"));
    let run = lab.run(EMPTY).options(["--check", "name", "--allow", "maps.example.net"]);
    let outcome = run.sh("curl -sS https://maps.example.net/ && ! curl -s https://other.example.net/");
    assert_eq!(outcome.success().stderr_has("other.example.net").stdout, "hello from maps.example.net\n");
    other.assert_untouched();
    run.log().assert_has(json!({"event": "deny", "host": "other.example.net"}));
    run.log().assert_has(json!({"event": "end", "status": 0}));
}

#[test]
fn the_exit_status_is_the_jobs_or_a_shells() {
    let lab = Lab::new();
    lab.write("work/data", "not a program");
    lab.run(EMPTY).sh("exit 7").exits(7);
    lab.run(EMPTY).sh("kill -SEGV $$").exits(128 + libc::SIGSEGV);
    lab.run(EMPTY)
        .command(["no-such\x1b[2J"])
        .outcome()
        .exits(127)
        .stderr_has("not found")
        .never_says("\x1b");
    lab.run(EMPTY).command(["./data"]).outcome().exits(126);
}

#[test]
fn a_fault_of_evalguards_is_125_and_starts_nothing() {
    let lab = Lab::new();
    lab.write("work/taken.jsonl", "kept");
    for (options, cause) in [
        (["--policy", "missing.toml"], "missing.toml"),
        (["--allow", "*.example.net"], "wildcard"),
        (["--user", "no-such-user"], "no-such-user"),
        (["--user", "4294967295"], "no user"),
        (["--job", "../x"], "an id has"),
        (["--check", "strict"], "strict"),
        (["--env", "=x"], "name is missing"),
        (["--log", "taken.jsonl"], "taken.jsonl"),
    ] {
        lab.evalguard(["run"])
            .args(options)
            .args(["--", "touch", "ran"])
            .outcome()
            .exits(125)
            .stderr_has(cause);
    }
    assert!(!lab.work_dir().join("ran").exists());
    assert_eq!(fs::read_to_string(lab.work_dir().join("taken.jsonl")).unwrap(), "kept");
    assert!(job_cgroups(&lab).is_empty());
}

#[test]
fn denials_fail_the_run_only_when_asked() {
    let lab = Lab::new();
    let denied = "getent hosts other.example.net; exit 3";
    lab.run(EMPTY).sh(denied).exits(3);
    lab.run(EMPTY).options(["--fail-on-denial"]).sh(denied).exits(121);
    lab.run(EMPTY).options(["--fail-on-denial"]).sh("exit 3").exits(3);
}

#[test]
fn a_trip_is_announced_and_is_124() {
    let lab = Lab::new();
    let _maps = lab.host("maps.example.net");
    let script = "curl -s https://maps.example.net; curl -s https://maps.example.net; read line; echo on";
    let start = |action| {
        let run = lab.run(&format!("{MAPS}\ncheck = 'name'\n[budget]\nconnects = 1\non_trip = '{action}'"));
        let job = run.command(["sh", "-c", script]).background();
        job.wait_for("the job has tripped");
        job
    };
    start("block").wait().exits(124).stdout_has("on\n");
    start("kill").wait().exits(124).never_says("\non\n");

    let mut frozen = start("freeze");
    let events = job_cgroups(&lab)[0].join("cgroup.events");
    wait_until("the job is frozen", || fs::read_to_string(&events).unwrap().contains("frozen 1"));
    assert!(frozen.is_running());
    frozen.signal(libc::SIGTERM);
    frozen.wait().exits(124).never_says("\non\n");
}

#[test]
fn pipes_files_and_the_umask_pass_through() {
    let lab = Lab::new();
    let script = "cat; echo out >/dev/stdout; echo err >/dev/stderr";
    let outcome = lab.run(EMPTY).command(["sh", "-c", script]).outcome_with_input("in\n");
    assert_eq!(outcome.success().stderr_has("err\n").stdout, "in\nout\n");

    let script = r#"umask 027; ulimit -Sn 333; "$0" run -- sh -c 'umask; ulimit -n' >../out
        "$0" run -- yes | head -1; cat ../out"#;
    let outcome = lab.node().command("sh").args(["-c", script]).arg(evalguard_tests::binary()).outcome();
    assert_eq!(outcome.success().stdout, "y\n0027\n333\n");
}

#[test]
fn signals_reach_the_job() {
    let lab = Lab::new();
    let script = "trap 'echo usr1' USR1; trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done";
    let job = lab.run(EMPTY).command(["sh", "-c", script]).background();
    job.wait_for("ready");
    job.signal(libc::SIGUSR1);
    job.wait_for("usr1");
    job.signal(libc::SIGTERM);
    job.wait().exits(9);

    let job = lab.run(EMPTY).command(["sh", "-c", "(echo ready; exec sleep 1000); :"]).background();
    job.wait_for("ready");
    job.signal(libc::SIGINT);
    job.wait().exits(128 + libc::SIGINT);
}

#[test]
fn nothing_outlives_the_job() {
    let lab = Lab::new();
    let mounts = || lab.node().sh("cat /proc/self/mountinfo; ipcs -m").stdout;
    let before = mounts();
    lab.run(EMPTY).sh("setsid sleep 1000 & ipcmk -M 4096").success();
    assert_eq!(
        fs::read_to_string(lab.cgroup().join("cgroup.events")).unwrap().lines().next(),
        Some("populated 0")
    );
    assert!(job_cgroups(&lab).is_empty());
    assert_eq!(mounts(), before);
}

#[test]
fn after_kill_9_the_job_stays_restricted_until_the_next_start_kills_it() {
    let lab = Lab::new();
    let other = lab.host("other.example.net");
    let script = format!(
        "echo ready; until [ -e go ]; do sleep 0.02; done; curl -s http://{}; echo curl $?
         python3 -c 'import socket; socket.socket(socket.AF_INET, socket.SOCK_DGRAM, 1)'; echo done; sleep 1000",
        other.v4()
    );
    let run = lab.run(EMPTY);
    let mut job = run.command(["sh", "-c", &script]).background();
    job.wait_for("ready");
    job.signal(libc::SIGKILL);
    wait_until("evalguard is dead", || !job.is_running());
    lab.write("work/go", "");
    job.wait_for("done");
    job.wait_for("curl 7");
    job.wait_for("PermissionError");
    other.assert_untouched();

    lab.run(EMPTY).sh("true").success();
    assert!(job_cgroups(&lab).is_empty());
    run.log().assert_has(json!({"event": "end", "ending": "orphaned"}));
}

#[test]
fn a_running_job_takes_a_new_policy() {
    let lab = Lab::new();
    let _maps = lab.host("maps.example.net");
    let run = lab.run(EMPTY);
    let mut job =
        run.command(["sh", "-c", "echo ready; read line; curl -sS https://maps.example.net"]).background();
    job.wait_for("ready");
    assert_eq!(run.status()["state"], "enforcing");
    lab.evalguard(["policy", "apply", &run.job]).arg(lab.policy("next.toml", MAPS)).outcome().success();
    job.send("\n");
    job.wait().success().stdout_has("hello from maps.example.net");
}
