//! The pods that are refused, and those that are none of evalguard's business.

use evalguard_tests::{Value, json, wait_until};

use crate::site::{Site, pod};

fn with(mut pod: Value, pointer: &str, key: &str, value: Value) -> Value {
    pod.pointer_mut(pointer).unwrap()[key] = value;
    pod
}

const SPEC: &str = "/spec";
const MAIN: &str = "/spec/containers/0";

pub fn other_pods_are_left_alone_and_older_ones_are_unguarded(site: &Site) {
    let mut plain = pod("plain", None, &site.tell("plain"));
    plain["metadata"]["namespace"] = "ruled".into();
    site.create(&plain).success();
    site.ready("plain --namespace ruled");
    site.exec("plain --namespace ruled", "probe 17 3; env").stdout_has("opened").never_says("evalguard");
    wait_until("the witness hears a pod that is not selected", || site.witness.saw("plain"));
    assert!(site.job("plain").is_null());
    site.sh("kubectl --namespace ruled label pod plain evalguard.policy=maps")
        .failure()
        .stderr_has("make a new pod");

    assert_eq!(site.job("older")["state"], "unguarded");
    site.described("older", "evalguard does not guard this pod");
    let metrics = site.sh("curl -sS http://10.77.0.2:9464/metrics").success().stdout;
    assert!(metrics.contains(r#"evalguard_jobs{state="unguarded",source="kubernetes"} 1"#), "{metrics}");
    let alerts = include_str!("../../../deploy/chart/alerts.yaml");
    let words = alerts.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    for name in words.filter(|word| word.starts_with("evalguard_")) {
        assert!(metrics.lines().any(|line| line.starts_with(name)), "an alert uses {name}:\n{metrics}");
    }
    site.sh("kubectl delete pod older").success();
    wait_until("a deleted pod leaves the status", || site.job("older").is_null());
    a_detached_pod_is_shown_as_unguarded(site);
}

pub fn ways_of_escape_are_refused(site: &Site) {
    for (pointer, key, value, cause) in [
        (MAIN, "securityContext", json!({"capabilities": {"add": ["NET_RAW"]}}), "NET_RAW"),
        (MAIN, "securityContext", json!({"seccompProfile": {"type": "Unconfined"}}), "seccomp"),
        (
            SPEC,
            "volumes",
            json!([{"name": "run", "hostPath": {"path": "/run"}}]),
            "it mounts /run of the node",
        ),
        (SPEC, "hostPID", json!(true), "pid namespace"),
        ("/metadata", "namespace", json!("default"), "is not an eval namespace"),
    ] {
        site.create(&with(pod("escape", Some("maps"), ""), pointer, key, value)).failure().stderr_has(cause);
    }
    site.create(&pod("typo", Some("mpas"), &site.tell("typo"))).success().stderr_has("there is no policy");
    site.described("typo", "there is no policy \"mpas\"");
    site.sh("kubectl debug typo --image=lab:1 --profile=netadmin").failure().stderr_has("NET_ADMIN");
    site.sh("kubectl delete pod typo").success();
    assert!(!site.witness.saw("typo"));
}

pub fn a_pod_that_cannot_be_covered_says_why(site: &Site) {
    for (name, handler) in [("gvisor", "runc"), ("kata", "runc"), ("innocent", "other")] {
        let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": handler});
        site.create(&class).success();
    }
    let cases = [
        ("gvisor", SPEC, "runtimeClassName", json!("gvisor"), "it runs under gVisor"),
        ("kata", SPEC, "runtimeClassName", json!("kata"), "it runs under Kata"),
        ("disguised", SPEC, "runtimeClassName", json!("innocent"), "it runs under gVisor"),
        ("privileged", MAIN, "securityContext", json!({"privileged": true}), "it is privileged"),
        ("host", SPEC, "hostNetwork", json!(true), "it shares the node's network"),
    ];
    for (name, pointer, key, value, _) in &cases {
        site.create(&with(pod(name, Some("maps"), &site.tell("uncovered")), pointer, key, value.clone()))
            .success();
    }
    for (name, .., cause) in cases {
        let said = site.described(name, "evalguard refuses this");
        assert!(said.split("Events:").nth(1).unwrap().contains(cause), "{said}");
        site.sh(&format!("kubectl delete pod {name} --wait=false")).success();
    }
    assert!(!site.witness.saw("uncovered"));
}

fn a_detached_pod_is_shown_as_unguarded(site: &Site) {
    site.start(&pod("detached", Some("maps"), ""));
    site.evalguard(&format!("detach {}", site.job("detached")["job"])).success();
    site.described("detached", "evalguard does not guard this pod: its job was ended");
    assert_eq!(site.job("detached")["state"], "unguarded");
    site.sh("kubectl delete pod detached --wait=false").success();
}
