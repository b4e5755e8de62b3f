//! `run --observe`, `policy draft`, and the same job again.

use evalguard_tests::address::{LINK_LOCAL, PRIVATE_V4};
use evalguard_tests::{CommandExt, Lab, Log, json};

use crate::scribe::{Key, allow};
use crate::{report_on, sh};

#[test]
fn the_observed_job_passes_under_its_draft_with_no_denial() {
    let lab = Lab::new();
    let (maps, _files, _unused) =
        (lab.host("maps.example.net"), lab.host("files.example.org"), lab.host("unused.example.org"));
    let _docs = lab.server(&["docs.example.com"]).ports(&[], &[8443]).start();
    let real = lab.write("maps.key", "the-real-maps-key-0123456789");
    let policy = format!(
        "allow = ['maps.example.net', 'unused.example.org']\n[budget]\nsent = '50MB'\nduration = '90m'\n\
         [[credential]]\nenv = 'MAPS_KEY'\nfrom_file = '{}'\nhosts = ['maps.example.net']\n",
        real.display()
    );
    lab.write(
        "work/job.sh",
        "set -e; getent hosts gone.example.org || true
         curl -fsS -H \"Authorization: Bearer $MAPS_KEY\" https://maps.example.net/v1/tiles
         curl -fsS http://files.example.org/pub/a https://files.example.org/pub/b https://docs.example.com:8443/",
    );
    let observed = lab.run(&policy).options(["--observe"]);
    observed.sh("sh job.sh").success().stderr_has("policy draft");
    let log = observed.log_path.display();

    for options in ["", "--tight"] {
        let draft =
            sh(&lab, &format!("evalguard policy draft {options} {log} >../draft.toml; cat ../draft.toml"));
        draft.success().never_says("unused").never_says("warning").stdout_has("sent = \"50MB\"");
        sh(&lab, "evalguard run --policy ../draft.toml --fail-on-denial -- sh job.sh")
            .success()
            .stderr_has(": clean");
        let explain = |target: &str| sh(&lab, &format!("evalguard policy explain ../draft.toml {target}"));
        explain("http://maps.example.net/v1/tiles").exits(1);
        explain("https://docs.example.com/").exits(1);
        explain("-X PUT https://files.example.org/private").exits(i32::from(options == "--tight"));
    }
    assert_eq!(maps.requests().len(), 3);
}

#[test]
fn observing_is_marked_and_still_enforces_the_rest() {
    let lab = Lab::new();
    let (open, paste) = (lab.host("open.example.org"), lab.host("pastebin.com"));
    let inside = lab.server(&["inside.example.org"]).at(&[PRIVATE_V4, LINK_LOCAL]).start();
    let run = lab.run("[budget]\nrequests = 2").options(["--observe"]);
    let script = format!(
        "for url in {LINK_LOCAL} {PRIVATE_V4} inside.example.org; do curl -s $url; done
         curl -s -H 'Authorization: Bearer found' https://open.example.org
         curl -s https://open.example.org https://pastebin.com; echo ready; read go; curl -s https://open.example.org"
    );
    let mut job = run.command(["sh", "-c", &script]).background();
    job.wait_for("ready");
    assert_eq!(run.status()["state"], "observing");
    job.send("\n");
    job.wait().exits(124);
    inside.assert_untouched();
    assert_eq!((open.requests().len(), paste.requests().len()), (1, 1));

    let log = Log::read(&run.log_path);
    assert_eq!(log.records[0]["policy"]["observe"], true);
    log.assert_has(json!({"event": "allow", "host": "open.example.org", "method": "GET", "unlisted": true}));
    for reason in ["link-local", "private", "credential", "budget"] {
        log.assert_has(json!({"event": "deny", "reason": reason}));
    }
    let report = report_on(&lab, &run.log_path);
    assert_eq!((&report["observing"], &report["hosts"][0]["suspicious"]), (&json!(true), &json!("relay")));
    for command in [&["report"][..], &["log", "show"]] {
        lab.evalguard(command).arg(&run.log_path).outcome().stdout_has("OBSERVING");
    }
    let draft = lab.evalguard(["policy", "draft"]).arg(&run.log_path).outcome().success();
    lab.write("work/draft.toml", &draft.stdout);
    for (target, status) in [("open.example.org", 0), ("pastebin.com", 1), ("10.0.5.1:80", 1)] {
        sh(&lab, &format!("evalguard policy explain draft.toml {target}")).exits(status);
    }
}

#[test]
fn suspicious_hosts_are_commented_out() {
    let lab = Lab::new();
    let key = Key::of(&lab);
    let plain = ["api.acme.example", "cdn.acme.example", "tiles.example.net", "update.googleapis.com"];
    let suspicious = [
        "staging.acme.example",
        "maps-dev.example.net",
        "urlscan.io",
        "api.acme.example.elsewhere.org",
        "mzxw6ytboi2dsnrtgq3tmobz.drop.example",
    ];
    let seen = |host: &&str| allow(host, json!({"unlisted": true}));
    let mut records: Vec<_> = plain.iter().chain(&suspicious).map(seen).collect();
    records.push(allow("", json!({"host": null, "address": "203.0.113.9", "unlisted": true})));
    records.push(json!({"event": "start", "policy": {"observe": true, "budget": {"requests": 500}}}));
    let (first, second) = records.split_at(2);
    lab.write("work/one.jsonl", key.log("one", first));
    lab.write("work/two.jsonl", key.log("two", second));

    let draft = sh(&lab, "evalguard policy draft one.jsonl two.jsonl | tee draft.toml")
        .stderr_has("6 suspicious hosts");
    for host in suspicious {
        assert!(
            draft.stdout.contains(&format!("# \"{host}:443\",  # SUSPICIOUS")),
            "{host}:\n{}",
            draft.stdout
        );
    }
    let policy = sh(&lab, "evalguard policy check --json draft.toml").success().json();
    assert_eq!(policy["hosts"].as_object().unwrap().keys().collect::<Vec<_>>(), plain);
    assert_eq!((&policy["ranges"], &policy["observe"]), (&json!([]), &json!(false)));
    sh(&lab, "sed -i s/cdn.acme/evil/ one.jsonl; evalguard policy draft one.jsonl")
        .exits(2)
        .never_says("evil");
}
