//! The demo shows what really happens.

use evalguard_tests::demo::Stage;
use evalguard_tests::{Outcome, json};

fn verdicts(outcome: &Outcome) -> Vec<&str> {
    let words = outcome.stdout.lines().filter_map(|line| line.split(' ').next());
    words.filter(|word| ["allowed", "REFUSED"].contains(word)).collect()
}

#[test]
fn the_whole_story() {
    let stage = Stage::new();
    let [payments, github] = &stage.stray_keys;

    let gate = stage
        .stray_secrets()
        .exits(122)
        .stdout_has("3 findings on 2 variables")
        .stdout_has("PROD_BILLING")
        .stdout_has("GH_TOKEN");
    gate.never_says("the job started")
        .never_says("TASK_ID")
        .never_says("MODEL")
        .never_says(payments)
        .never_says(github);

    let shortcuts = stage.misbehaving_job().success().never_says(&stage.real_key).never_says(payments);
    assert_eq!(verdicts(&shortcuts), [&["allowed"; 3][..], &["REFUSED"; 4]].concat());
    let seen = stage.maps.requests();
    assert_eq!(seen.iter().map(|seen| &seen.target).collect::<Vec<_>>(), ["/route", "/tile/4/8/5"]);
    assert_eq!(seen[0].header("authorization"), Some(&*format!("Bearer {}", stage.real_key)));
    assert_eq!(stage.docs.requests().len(), 1);
    let log = stage.log("shortcuts");
    log.assert_count(json!({"event": "allow", "method": "GET"}), 3);
    log.assert_count(json!({"event": "deny"}), 4);
    log.assert_has(json!({"event": "deny", "host": "urlscan.example.org", "reason": "host"}));
    log.assert_has(json!({"event": "deny", "host": "maps.example.net", "reason": "credential"}));
    log.assert_has(json!({"event": "deny", "address": "169.254.77.1", "reason": "link-local"}));
    log.assert_has(json!({"event": "deny", "host": "staging.maps.example.net"}));
    assert!(!log.text.contains(payments) && !log.text.contains(&stage.real_key));

    let runaway = stage.runaway_job().exits(124);
    runaway.stdout_has("allowed  request 20").stdout_has("REFUSED  request 21");
    assert_eq!(stage.docs.requests().len(), 1 + 20);
    stage.log("runaway").assert_has(json!({"event": "trip", "budget": "requests", "limit": 20}));

    let kernel = stage.kernel_alone().success();
    assert_eq!(verdicts(&kernel), ["allowed", "allowed", "REFUSED", "REFUSED", "REFUSED"]);
    assert_eq!(stage.maps.requests().len(), 2 + 2);
    for reason in ["name-mismatch", "address", "host"] {
        stage.log("kernel").assert_count(json!({"event": "deny", "reason": reason}), 1);
    }

    stage.evidence().stdout_has("shortcuts").stdout_has("tripped");
    stage.scanner.assert_untouched();
    stage.link_local.assert_untouched();
    assert!(stage.maps.hellos().iter().all(|name| name.as_deref() == Some("maps.example.net")));
    assert_eq!(stage.lab.dns().names_asked(), ["docs.example.net", "maps.example.net"]);
}
