//! The API, as a harness uses it and as a job must not.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use evalguard_tests::{CommandExt, binary, json, wait_until};

use crate::node::{ALICE, BOB, GROUP, Job, Node, ids};

/// A job whose user is in the agent's group, so that only its being guarded keeps it out.
fn members_job(node: &Node, id: &str) -> Job {
    node.job_with(id, &format!("setpriv --reuid={ALICE} --regid={ALICE} --groups={GROUP}"))
}

#[test]
fn a_harness_gets_a_jobs_verdict_while_it_runs_and_after_it_ends() {
    let mut node = Node::new();
    let _maps = node.lab.host("maps.example.net");
    node.lab.policy("policies/maps.toml", "allow = ['maps.example.net']");
    let cgroup = node.lab.add_cgroup("sample");
    let request = json!({"cgroup": cgroup, "policy": "maps", "check": "name", "job": "sample", "labels": {"task": "t1"}});
    let (code, status) = node.api(0, "POST", "/v1/jobs", &request.to_string());
    assert_eq!(
        (code, &status["state"], &status["labels"]["task"]),
        (200, &json!("enforcing"), &json!("t1")),
        "{status}"
    );
    assert_eq!(node.api(0, "POST", "/v1/jobs", &request.to_string()).0, 409);
    assert_eq!(ids(&node.api(0, "GET", "/v1/jobs", "").1), ["sample"]);

    let mut job = node.job("sample");
    assert_eq!(
        [job.ask("https('maps.example.net')"), job.ask("lookup('paste.example.org')")],
        ["200", "NXDOMAIN"]
    );
    let expect_report = |node: &Node| {
        let (_, report) = node.api(0, "GET", "/v1/jobs/sample/report", "");
        assert_eq!(
            [&report["hosts"][0]["host"], &report["denials"][0]["host"]],
            ["maps.example.net", "paste.example.org"],
            "{report}"
        );
        report
    };
    expect_report(&node);
    assert_eq!(node.api(0, "PUT", "/v1/jobs/sample/policy", r#"{"policy": "nothing"}"#).0, 200);
    assert_eq!(job.ask("lookup('maps.example.net')"), "NXDOMAIN");

    job.exit();
    // At no moment between life and end is the job unknown.
    wait_until("the job has ended", || {
        let (code, status) = node.api(0, "GET", "/v1/jobs/sample", "");
        assert_eq!((code, &status["connects"]), (200, &json!(1)), "{status}");
        status["ended"] == true
    });
    node.stop_agent(libc::SIGKILL);
    node.start_agent(&binary());
    let (_, report) = node.api(0, "GET", "/v1/jobs/sample/report", "");
    assert_eq!(report["verdict"], "attempted", "{report}");
    assert_eq!(node.api(0, "PUT", "/v1/jobs/sample/policy", r#"{"policy": "nothing"}"#).0, 409);
}

#[test]
fn a_harness_gets_the_tokens_that_an_attached_job_needs() {
    let node = Node::new();
    let maps = node.lab.host("maps.example.net");
    let real = format!("real-{}", "7f3a".repeat(8));
    let key = node.lab.write("maps.key", &real);
    node.lab.node().sh(&format!("chmod 600 {key:?}")).success();
    let mut job = node.job("one");
    let credential =
        format!("[[credential]]\nenv = 'MAPS_KEY'\nfrom_file = {key:?}\nhosts = ['maps.example.net']\n");
    node.attach(&job, &format!("check = 'request'\nallow = ['maps.example.net']\n{credential}")).success();
    node.lab.write("work/ca.pem", node.evalguard("ca").success().stdout);

    let (_, environment) = node.api(0, "GET", "/v1/jobs/one/environment", "");
    let token = environment["MAPS_KEY"].as_str().unwrap();
    assert_ne!(token, real);
    let curl = format!(
        "curl -fso /dev/null --cacert ca.pem -H 'Authorization: Bearer {token}' https://maps.example.net"
    );
    assert_eq!(job.ask(&format!("os.system({curl:?})")), 0);
    assert_eq!(maps.requests()[0].header("authorization"), Some(format!("Bearer {real}").as_str()));
}

#[test]
fn bad_requests_get_a_status_and_a_cause() {
    let node = Node::new();
    for (uid, method, path, body, code, cause) in [
        (0, "GET", "/v2/jobs", String::new(), 404, "version 1"),
        (0, "PATCH", "/v1/jobs", String::new(), 405, "method"),
        (0, "GET", "/v1/jobs/none", String::new(), 404, "no job none"),
        (0, "GET", "/v1/jobs/..%2Fkeys", String::new(), 400, "an id has"),
        (0, "POST", "/v1/jobs", "{".into(), 400, "line 1"),
        (0, "POST", "/v1/jobs", r#"{"policy": "nothing"}"#.into(), 400, "`cgroup` or `pid`"),
        (0, "POST", "/v1/jobs", r#"{"policy": "nothing", "cgrup": "/x"}"#.into(), 400, "cgrup"),
        (0, "POST", "/v1/jobs", r#"{"policy": "nothing", "cgroup": "/x/../.."}"#.into(), 400, "no cgroup"),
        (0, "POST", "/v1/jobs", format!("{{\"policy\": {}", "[".repeat(100_000)), 400, "recursion"),
        (ALICE, "POST", "/v1/jobs", " ".repeat(3 << 20), 413, "bytes"),
    ] {
        let answer = node.api(uid, method, path, &body);
        assert!(
            answer.0 == code && answer.1["error"].as_str().unwrap().contains(cause),
            "{method} {path}: {answer:?}"
        );
    }
    let mut raw = UnixStream::connect(node.socket()).unwrap();
    raw.write_all(b"\x16\x03\x01 not HTTP\r\n\r\n").unwrap();
    let mut answer = String::new();
    raw.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 400"), "{answer}");
    assert_eq!(node.api(0, "GET", "/v1/agent", "").1["policies"], json!(["nothing"]));
}

#[test]
fn a_guarded_job_cannot_use_it_on_a_new_or_an_old_connection() {
    let node = Node::new();
    let mut job = members_job(&node, "one");
    let says = |job: &mut Job, connection: &str| {
        job.ask(&format!("http({connection})")).as_str().unwrap().to_owned()
    };
    job.ask(&format!("held.update(old=unix({:?}))", node.socket()));
    assert!(says(&mut job, "held['old']").starts_with("HTTP/1.1 200"));

    node.evalguard_as(ALICE, &format!("attach --pid {} --policy nothing --job one", job.pid)).success();
    for connection in ["held['old']".to_owned(), format!("unix({:?})", node.socket())] {
        let answer = says(&mut job, &connection);
        assert!(answer.starts_with("HTTP/1.1 403") && answer.contains("guarded job"), "{answer}");
    }
    // Nor as root, nor from a cgroup below.
    let below = node.lab.add_cgroup("one/below");
    let script = format!("echo $$ > {below:?}/cgroup.procs; exec {:?} detach one", binary());
    node.lab.node().sh(&script).failure().stderr_has("guarded job");
    assert_eq!(node.status("one")["state"], "enforcing");
}

#[test]
fn a_connection_is_no_good_once_its_process_id_has_passed_to_another() {
    let node = Node::without_agent();
    let cgroup = node.lab.add_cgroup("one");
    // In a PID namespace of its own, the test can choose the next process id.
    let script = node.lab.write("reuse.py", include_str!("reuse.py"));
    let mut command = node.lab.node().command("unshare");
    command.args(["--pid", "--fork", "--mount-proc", "python3"]).args([script, binary(), cgroup]);
    let outcome = command.outcome().success().stdout_has("same id: True").stdout_has("HTTP/1.1 403");
    outcome.stdout_has("still enforcing");
}

#[test]
fn one_callers_idle_connections_keep_nobody_else_out() {
    let node = Node::new();
    let (mut hog, mut guarded) = (members_job(&node, "hog"), members_job(&node, "guarded"));
    node.attach(&guarded, "").success();
    let flood = format!("len([held.update({{n: unix({:?})}}) for n in range(500)])", node.socket());
    guarded.ask(&flood);
    assert_eq!(node.api(ALICE, "GET", "/v1/jobs", "").0, 200, "a guarded job uses none of its user's share");
    hog.ask(&flood);

    assert_eq!(node.api(BOB, "GET", "/v1/jobs", "").0, 200);
    assert_eq!(node.jobs(), ["guarded"]);
    assert!(node.agent_descriptors() < 400);
    wait_until("the hog is told why", || {
        node.evalguard_as(ALICE, "status").failure().stderr.contains("128 connections")
    });
}
