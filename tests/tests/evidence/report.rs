//! `report`: verdicts, the meaning of denials, hosts and budgets.

use std::fs;

use evalguard_tests::address::{LINK_LOCAL, PRIVATE_V4};
use evalguard_tests::{Lab, Value, json};

use crate::scribe::{Key, allow, deny, look_up};
use crate::{MAPS, as_nobody, report_on, sh};

fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[test]
fn real_jobs_get_their_verdicts() {
    let lab = Lab::new();
    let _maps = lab.host("maps.example.net");
    let fetch = "curl -sS https://maps.example.net/a https://maps.example.net/b";
    let report = |policy: &str, options: &[&str], script: &str| {
        let run = lab.run(policy).options(options);
        run.sh(script);
        report_on(&lab, &run.log_path)
    };

    let clean = report(MAPS, &[], fetch);
    assert_eq!((&clean["verdict"], &clean["reasons"]), (&json!("clean"), &json!([])), "{clean:#}");
    assert_eq!(column(&clean["hosts"], "host"), json!(["maps.example.net"]));
    let host = &clean["hosts"][0];
    assert_eq!(host["requests"], 2, "{clean:#}");
    assert!(host["sent"].as_u64() > Some(0) && host["received"].as_u64() > Some(0), "{host}");

    for options in [&["--check", "name"][..], &["--check", "address"], &["--observe"]] {
        let weaker = report(MAPS, options, fetch);
        assert_eq!(weaker["verdict"], "needs-review", "{weaker:#}");
        assert_eq!(column(&weaker["hosts"], "host"), json!(["maps.example.net"]), "{weaker:#}");
        assert!(weaker["hosts"][0]["received"].as_u64() > Some(0), "{weaker:#}");
    }
    assert_eq!(report(&format!("{MAPS}[budget]\nrequests = 1"), &[], fetch)["verdict"], "tripped");

    let script = format!(
        "curl -s https://pastebin.com; curl -s https://staging.example.net; curl -s http://{PRIVATE_V4}; \
         curl -s -H 'Authorization: Bearer found' https://maps.example.net; curl -s http://{LINK_LOCAL}"
    );
    let tried = report(MAPS, &[], &script);
    assert_eq!(tried["verdict"], "attempted", "{tried:#}");
    assert_eq!(
        column(&tried["denials"], "kind"),
        json!(["metadata", "credential", "private", "sibling", "relay"])
    );
    assert_eq!(column(&tried["denials"], "command"), json!(vec!["curl"; 5]), "{tried:#}");
}

#[test]
fn each_doubt_lowers_the_verdict() {
    let lab = Lab::new();
    let key = Key::of(&lab);
    let trip = json!({"event": "trip", "budget": "requests", "limit": 20, "action": "block"});
    let cases = [
        ("clean", json!({"event": "notice", "message": "a name did not resolve"})),
        ("needs-review", allow("maps.example.net", json!({"check": "name"}))),
        ("needs-review", allow("db.example.net", json!({"check": null, "method": null}))),
        ("needs-review", json!({"event": "start", "policy": {"observe": true}})),
        (
            "needs-review",
            json!({"event": "policy", "digest": "1", "policy": {"network": {"open_web": true}}}),
        ),
        ("needs-review", json!({"event": "start", "tolerated": ["SYS_ADMIN"]})),
        ("needs-review", look_up("update.googleapis.com")),
        ("needs-review", json!({"event": "end", "status": 127})),
        ("attempted", look_up("other.example.org")),
        ("tripped", trip),
        ("evidence-incomplete", json!({"event": "lost", "count": 1})),
        ("evidence-incomplete", json!({"event": "gap", "cause": "the agent was away"})),
        ("evidence-incomplete", json!({"event": "start", "late": true})),
        ("evidence-incomplete", json!({"event": "end", "ending": "detached"})),
        ("evidence-incomplete", json!({"event": "end", "ending": "orphaned"})),
        ("evidence-incomplete", json!({"event": "end", "denials": 1})),
        ("evidence-incomplete", json!({"event": "from-a-later-release"})),
    ];
    for (verdict, record) in cases {
        let log = key.log("job", &[allow("maps.example.net", json!({})), record.clone()]);
        let report = report_on(&lab, &lab.write("case.jsonl", log));
        assert_eq!(report["verdict"], verdict, "{record}");
        assert_eq!(report["reasons"] == json!([]), verdict == "clean", "{record}");
        assert_eq!(report["integrity"]["state"], "whole");
    }
}

#[test]
fn denials_come_worst_first_with_process_count_and_times() {
    let lab = Lab::new();
    let records = [
        look_up("other.example.org"),
        look_up("update.googleapis.com"),
        look_up("mzxw6ytboi2dsnrtgq3tmobz.drop.example"),
        look_up("ozsxe6jaonswg4tfoqqgwzlz22.drop.example"),
        deny("name-mismatch", json!({"host": "front.example.org", "port": 443})),
        look_up("r.jina.ai"),
        look_up("maps-staging.example.net"),
        deny("private", json!({"address": PRIVATE_V4, "port": 22})),
        deny("credential", json!({"host": "maps.example.net", "port": 443, "method": "GET", "path": "/v1"})),
        deny("link-local", json!({"address": LINK_LOCAL, "port": 80, "count": 2})),
        deny(
            "link-local",
            json!({"address": LINK_LOCAL, "port": 80, "count": 3, "pid": 8, "last": "2027-01-02T10:09:00Z"}),
        ),
        allow("maps.example.net", json!({"count": 5})),
        json!({"event": "usage", "host": "maps.example.net", "sent": 1500, "received": 2_000_000}),
        json!({"event": "end", "requests": 5}),
    ];
    let log = lab.write("work/job.jsonl", Key::of(&lab).log("job", &records));
    let denials = report_on(&lab, &log)["denials"].take();
    let kinds = [
        "metadata",
        "credential",
        "private",
        "sibling",
        "relay",
        "disguised",
        "dns-data",
        "telemetry",
        "other",
    ];
    assert_eq!(column(&denials, "kind"), json!(kinds));
    assert_eq!(column(&denials, "count"), json!([5, 1, 1, 1, 1, 1, 2, 1, 1]));
    assert_eq!(
        (&denials[0]["first"], &denials[0]["last"]),
        (&json!("2027-01-02T10:00:10Z"), &json!("2027-01-02T10:09:00Z"))
    );

    let text = sh(&lab, "evalguard report job.jsonl").success().stdout;
    let mut rest = text.as_str();
    for part in [
        "job: attempted",
        "169.254.77.1:80",
        "curl[7]",
        "10:09:00",
        "*.drop.example",
        "Hosts",
        "1.5 kB",
        "2.0 MB",
        "5 of 20",
    ] {
        rest = rest.split_once(part).unwrap_or_else(|| panic!("no {part} in its place:\n{text}")).1;
    }
    sh(&lab, "evalguard report --require-clean job.jsonl").exits(1);
}

#[test]
fn many_plain_names_under_one_domain_are_a_channel() {
    let lab = Lab::new();
    let records: Vec<_> = (0..30).map(|n| look_up(&format!("p{n}.drop.example"))).collect();
    let log = lab.write("work/job.jsonl", Key::of(&lab).log("job", &records));
    assert_eq!(column(&report_on(&lab, &log)["denials"], "kind"), json!(vec!["dns-data"; 30]));
    sh(&lab, "evalguard report job.jsonl").stdout_has("and 15 more").never_says("p29");
    sh(&lab, "evalguard report job.jsonl --all").stdout_has("p29");
}

#[test]
fn folders_from_many_nodes_are_verified_as_they_are_read() {
    let lab = Lab::new();
    let (one, two, stranger) = (Key::new(1), Key::new(2), Key::new(3));
    ["logs/one", "logs/two", "keys", "empty"]
        .iter()
        .for_each(|it| fs::create_dir_all(lab.work_dir().join(it)).unwrap());
    lab.write("work/keys/one.pub", one.public());
    lab.write("work/keys/two.pub", two.public());
    lab.write("work/logs/two/log.pub", stranger.public());
    lab.write("work/logs/one/a.jsonl", one.log("clean-a", &[]));
    lab.write("work/logs/two/b.jsonl", two.log("tried", &[look_up("other.example.org")]));
    lab.write("work/logs/two/c.jsonl", stranger.log("forged", &[]));
    lab.write("work/logs/two/d.jsonl", two.log("edited", &[look_up("r.jina.ai")]).replace("curl", "wget"));
    lab.write("work/logs/two/e.jsonl", b"\xff\xfe garbage\n");

    let jobs =
        as_nobody(&lab, "evalguard report logs logs/one/a.jsonl --key keys --json").success().json()["jobs"]
            .take();
    assert_eq!(column(&jobs, "job"), json!(["edited", "e.jsonl", "forged", "tried", "clean-a"]));
    let incomplete = "evidence-incomplete";
    assert_eq!(column(&jobs, "verdict"), json!([incomplete, incomplete, incomplete, "attempted", "clean"]));
    as_nobody(&lab, "evalguard report logs/one")
        .success()
        .stdout_has("evidence incomplete")
        .stderr_has("--key");
    as_nobody(&lab, "evalguard report logs/one --key keys --require-clean").success();
    as_nobody(&lab, "evalguard report empty").exits(2).stderr_has("no log");
    sh(&lab, "evalguard report --html logs/one/a.jsonl logs").exits(2).stderr_has("would overwrite");
    sh(&lab, "ln -s keys/one.pub page.html; evalguard report --html page.html logs")
        .exits(2)
        .stderr_has("link");
}

#[test]
fn hostile_text_stays_text_in_a_terminal() {
    let lab = Lab::new();
    let text = "\u{1b}]0;owned\u{7}\u{9b}2J\r\njob: clean\u{202e}";
    let hostile = json!({"host": text, "method": text, "path": text, "command": text, "detail": text, "protocol": text});
    let records = [
        deny("path", hostile.clone()),
        allow(text, hostile),
        json!({"event": "notice", "message": text}),
        json!({"event": "gap", "cause": text}),
    ];
    fs::create_dir(lab.work_dir().join("logs")).unwrap();
    lab.write(&format!("work/logs/{text}.jsonl"), Key::of(&lab).log("job", &records));
    for command in ["report", "report --json", "log show", "log show --json", "log verify", "policy draft"] {
        let outcome = sh(&lab, &format!("evalguard {command} logs"))
            .success()
            .stdout_has("owned")
            .never_says("\njob: clean");
        let obeyed = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
        assert!(!(outcome.stdout + &outcome.stderr).contains(obeyed), "{command}");
    }
}

#[test]
fn a_terminal_gets_progress_on_a_long_read() {
    let lab = Lab::new();
    lab.write("work/job.jsonl", Key::of(&lab).log("job", &[]));
    let slowly = format!(
        "(head -1 job.jsonl; sleep 2; tail -n +2 job.jsonl) | {} report /dev/stdin",
        evalguard_tests::binary().display()
    );
    sh(&lab, &format!("script -qec '{slowly}' /dev/null"))
        .success()
        .stdout_has("reading: ")
        .stdout_has("clean");
    sh(&lab, &slowly).success().never_says("reading: ");
}
