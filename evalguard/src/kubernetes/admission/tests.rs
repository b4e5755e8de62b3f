use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::review::{Reviewer, Step};
use crate::kubernetes::hold::{MOUNT, Ticket};
use crate::kubernetes::policies::Policies;

struct Api(Reviewer, #[expect(dead_code, reason = "it holds the policies")] TempDir);

impl Api {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        for (name, text) in [("strict", ""), ("lax", "[job]\ntolerate = ['NET_RAW', 'seccomp']")] {
            let path = directory.path().join(format!("{name}.toml"));
            fs::write(&path, format!("version = 1\n{text}")).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap();
        }
        let settings = toml::from_str("namespaces = ['evals']\nhost_paths = ['/data']").unwrap();
        Self(Reviewer { settings, policies: Policies::new(directory.path()) }, directory)
    }

    fn step(&self, step: Step, mut pod: Value) -> Result<Value, String> {
        let review = json!({"request": {"uid": "1", "namespace": "evals", "object": pod}});
        let response = self.0.review(step, review.to_string().as_bytes()).unwrap()["response"].take();
        if response["allowed"] != true {
            return Err(response["status"]["message"].to_string());
        }
        let patch =
            response["patch"].as_str().map_or(b"[]".into(), |text| BASE64_STANDARD.decode(text).unwrap());
        for change in serde_json::from_slice::<Vec<Value>>(&patch).unwrap() {
            *pod.pointer_mut(change["path"].as_str().unwrap()).unwrap() = change["value"].clone();
        }
        Ok(pod)
    }

    fn admit(&self, policy: &str, spec: Value) -> Result<Value, String> {
        let pod = json!({"metadata": {"labels": {"evalguard.policy": policy}}, "spec": spec});
        self.step(Step::Validate, self.step(Step::Mutate, pod)?)
    }
}

fn ticket(pod: &Value) -> Ticket {
    Ticket::parse(super::pod::annotation(pod)).unwrap()
}

#[test]
fn every_container_is_held_and_loses_net_raw() {
    let own = json!({"seccompProfile": {"type": "RuntimeDefault"}, "capabilities": {"drop": ["KILL"]}});
    let spec = json!({"initContainers": [{"securityContext": own}], "containers": [{}]});
    let pod = Api::new().admit("strict", spec).unwrap();
    let (init, main) = (&pod["spec"]["initContainers"][0], &pod["spec"]["containers"][0]);
    assert_eq!(init["securityContext"]["capabilities"]["drop"], json!(["KILL", "NET_RAW"]));
    assert_eq!(main["securityContext"]["capabilities"]["drop"], json!(["NET_RAW"]));
    for holder in [&pod["spec"], init] {
        assert_eq!(holder["securityContext"]["seccompProfile"]["localhostProfile"], ticket(&pod).profile());
    }
    assert!([init, main].iter().all(|container| container["volumeMounts"][0]["mountPath"] == MOUNT));
}

#[test]
fn a_copy_of_a_pod_gets_a_hold_of_its_own() {
    let api = Api::new();
    let first = api.admit("strict", json!({"containers": [{}]})).unwrap();
    let copy = api.step(Step::Mutate, first.clone()).unwrap();
    assert_ne!(ticket(&copy).hold, ticket(&first).hold);
    assert!(!copy.to_string().contains(ticket(&first).hold.as_str()));
}

#[test]
fn what_a_later_webhook_adds_or_undoes_is_refused() {
    let api = Api::new();
    let pod = api.admit("strict", json!({"containers": [{}]})).unwrap();
    for (pointer, value) in [
        ("/spec/containers", json!([pod["spec"]["containers"][0], {}])),
        ("/spec/containers/0/volumeMounts", json!([])),
        ("/spec/containers/0/securityContext", json!({"privileged": true})),
        ("/spec/securityContext/seccompProfile", json!({"type": "RuntimeDefault"})),
        ("/spec/volumes", json!([])),
        ("/metadata/annotations", json!({})),
    ] {
        let mut changed = pod.clone();
        *changed.pointer_mut(pointer).unwrap() = value;
        assert!(api.step(Step::Validate, changed).is_err(), "{pointer}");
    }
}

#[test]
fn ways_of_escape_are_refused_unless_tolerated_or_listed() {
    let api = Api::new();
    let main = |container: Value| json!({"containers": [container]});
    let volume = |volume: Value| json!({"containers": [{}], "volumes": [volume]});
    let raw = main(json!({"securityContext": {"capabilities": {"add": ["cap_net_raw"]}}}));
    let unconfined = main(json!({"securityContext": {"seccompProfile": {"type": "Unconfined"}}}));
    for (spec, cause) in [
        (raw.clone(), "NET_RAW"),
        (unconfined.clone(), "seccomp"),
        (main(json!({"securityContext": {"capabilities": {"add": ["ALL"]}}})), "SYS_ADMIN"),
        (main(json!({"securityContext": {"procMount": "Unmasked"}})), "procMount"),
        (main(json!({"livenessProbe": {"httpGet": {"host": "192.0.2.1"}}})), "probe"),
        (volume(json!({"name": "v", "nfs": {"server": "192.0.2.1"}})), "nfs volume"),
        (volume(json!({"name": "v", "hostPath": {"path": "/data/link"}})), "/data/link"),
    ] {
        assert!(api.admit("strict", spec).unwrap_err().contains(cause), "{cause}");
    }
    api.admit("strict", volume(json!({"name": "v", "hostPath": {"path": "/data/"}}))).unwrap();
    for spec in [raw, unconfined] {
        let pod = api.admit("lax", spec.clone()).unwrap();
        let [asked, given] = [&spec, &pod["spec"]].map(|spec| &spec["containers"][0]["securityContext"]);
        assert!(asked.as_object().unwrap().iter().all(|(key, value)| given[key] == *value), "{given}");
    }
}

#[test]
fn a_pod_that_nothing_covers_is_kept_behind_the_profile() {
    let context = json!({"privileged": true, "seccompProfile": {"type": "Unconfined"}});
    let pod = Api::new()
        .admit("lax", json!({"hostNetwork": true, "containers": [{"securityContext": context}]}))
        .unwrap();
    let (refused, context) =
        (ticket(&pod).refused.unwrap(), &pod["spec"]["containers"][0]["securityContext"]);
    assert!(refused.contains("privileged") && refused.contains("hostNetwork"), "{refused}");
    assert_eq!(
        (&context["privileged"], &context["seccompProfile"]["type"]),
        (&json!(false), &json!("Localhost"))
    );
}

#[test]
fn the_ticket_has_the_run_and_the_tcp_ports() {
    let ports = json!([{"containerPort": 80, "protocol": "TCP"}, {"containerPort": 53, "protocol": "UDP"}]);
    let container = json!({"ports": ports, "startupProbe": {"grpc": {"port": 9}}, "livenessProbe": {"httpGet": {"port": "web"}}});
    let mut pod = json!({
        "metadata": {"labels": {"evalguard.policy": "strict"}, "ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": "sweep"}]},
        "spec": {"containers": [container]},
    });
    let found = ticket(&Api::new().step(Step::Mutate, pod.clone()).unwrap());
    assert_eq!((found.listen, found.run.unwrap().as_str()), (vec![9, 80], "sweep"));
    pod["metadata"]["labels"]["evalguard.run"] = "chosen".into();
    assert_eq!(ticket(&Api::new().step(Step::Mutate, pod).unwrap()).run.unwrap().as_str(), "chosen");
}

#[test]
fn what_is_not_a_review_of_a_pod_is_an_error() {
    let review =
        |object: &str| format!(r#"{{"request": {{"uid": "1", "namespace": "evals", "object": {object}}}}}"#);
    let labelled = |spec| {
        review(&format!(r#"{{"metadata": {{"labels": {{"evalguard.policy": "strict"}}}}, "spec": {spec}}}"#))
    };
    for body in
        ["".into(), "[".repeat(100_000), review("7"), labelled("7"), labelled(r#"{"containers": [7]}"#)]
    {
        assert!(Api::new().0.review(Step::Mutate, body.as_bytes()).is_err());
    }
}
