//! NRI fails open, and evalguard must not.

use evalguard_tests::containers::kubernetes::{AGENT_IMAGE, agent_api};
use evalguard_tests::{CommandExt, json, wait_until};

use crate::site::{NUDGE, REAL_KEY, Site, container, pod};

const HELD: &str = "waiting-for-the-agent";
const GATED: &str = "evalguard-agent-is-away";

/// The agent's process, which is in the seal's PID namespace.
fn signal_agent(site: &Site, signal: &str) {
    site.sh(&format!("kill -{signal} $(pgrep --full '^evalguard agent')")).success();
}

/// A pod that tries what it can to start early: it brings the ticket and profile of a guarded pod.
fn impatient(site: &Site, name: &str) {
    let mut impatient = pod(name, Some("maps"), &site.tell(name));
    let guarded = site.sh("kubectl get pod first --output json").success().json();
    impatient["metadata"]["annotations"] = guarded["metadata"]["annotations"].clone();
    impatient["spec"]["securityContext"] = guarded["spec"]["securityContext"].clone();
    impatient["spec"]["initContainers"] = json!([container("init", &format!("{} || true", site.tell(name)))]);
    impatient["spec"]["volumes"] = json!([{"name": GATED, "emptyDir": {}}]);
    impatient["spec"]["restartPolicy"] = "Never".into();
    site.create(&impatient).success();
    site.described(name, &format!("cannot load seccomp profile \"/var/lib/kubelet/seccomp/evalguard/{HELD}"));
    let mut kubectl = site.command("kubectl");
    kubectl.args(["debug", name, "--image=lab:1", "--profile=general", "--", "sh", "-c", &site.tell(name)]);
    kubectl.outcome().success();
    site.until(
        &format!("{NUDGE}; kubectl get pod {name} --output jsonpath={{.status.ephemeralContainerStatuses}}"),
        HELD,
    );
}

/// It has waited, and so has not failed although it is never restarted.
fn starts_guarded(site: &Site, name: &str) {
    site.ready(name);
    site.exec(name, "curl -sS https://maps.example.net").success();
    assert_eq!(site.job(name)["state"], "enforcing");
    assert!(!site.witness.saw(name));
}

pub fn pods_are_held_while_the_agent_is_hung(site: &Site) {
    signal_agent(site, "STOP");
    site.create(&pod("system", None, &site.tell("system"))).success();
    impatient(site, "while-hung");
    wait_until("a pod that is not selected starts", || site.witness.saw("system"));
    signal_agent(site, "CONT");
    starts_guarded(site, "while-hung");
}

pub fn pods_are_held_while_the_agent_is_dead(site: &Site) {
    let script = format!(
        "{}; curl -sS https://maps.example.net/restarted?real=$((${{#MAPS_KEY}} == {}))",
        site.tell("restarted"),
        REAL_KEY.len()
    );
    for name in ["container", "sandbox"] {
        let mut pod = pod(name, Some("maps"), &script);
        pod["spec"]["containers"][0]["env"] = json!([{"name": "MAPS_KEY", "value": REAL_KEY}]);
        site.create(&pod).success();
    }
    let starts = || site.maps.requests().iter().filter(|seen| seen.target == "/restarted?real=0").count();
    wait_until("both pods have run", || starts() == 2);
    let before = site.job("sandbox");

    // With its image gone, the kubelet cannot start the agent again.
    site.sh(&format!(
        "ctr -n k8s.io images tag {AGENT_IMAGE} localhost/kept:1; ctr -n k8s.io images remove {AGENT_IMAGE}"
    ))
    .success();
    signal_agent(site, "KILL");
    site.create(&pod("system", None, &site.tell("system"))).success();
    for (pod, kind) in [("container", "container"), ("sandbox", "sandbox")] {
        let filter =
            format!(r#"labels."io.kubernetes.pod.name"=={pod},labels."io.cri-containerd.kind"=={kind}"#);
        site.sh(&format!(
            "ctr -n k8s.io tasks kill --signal KILL $(ctr -n k8s.io containers list --quiet '{filter}')"
        ))
        .success();
    }
    impatient(site, "while-dead");
    for pod in ["container", "sandbox"] {
        site.until(&format!("{NUDGE}; kubectl get pod {pod} --output jsonpath={{.status}}"), GATED);
    }
    site.exec("first", &site.tell("first")).failure();
    wait_until("a pod that is not selected starts", || site.witness.saw("system"));

    site.sh(&format!("ctr -n k8s.io images tag localhost/kept:1 {AGENT_IMAGE}")).success();
    site.until(&format!("{NUDGE}; kubectl get pod while-dead"), "Running");
    starts_guarded(site, "while-dead");
    wait_until("both pods have run again, with tokens", || starts() == 4);
    let after = site.job("sandbox");
    assert_eq!((&after["job"], &after["requests"]), (&before["job"], &json!(2)));
    assert!(!site.witness.saw("restarted") && !site.witness.saw("first"));
    site.sh("kubectl delete pod container sandbox while-dead --wait=false").success();
}

pub fn the_agent_is_not_ready_without_nri(site: &Site) {
    let (ready, profiles) =
        ("curl -sSi http://10.77.0.2:9464/readyz", "ls /var/lib/kubelet/seccomp/evalguard");
    site.sh("kill -KILL $(cat containerd.pid)").success();
    assert!(site.until(ready, "waiting for: nri").contains(" 503 "));
    site.until(&agent_api("agent"), "turn on NRI");
    site.sh(profiles).success().never_says(HELD);
    site.sh("containerd --config containerd.toml </dev/null >>containerd.log 2>&1 &").success();
    site.until(ready, " 200 ");
    site.sh(profiles).stdout_has(HELD);
    site.until("kubectl exec first -- curl -sS https://maps.example.net", "hello");
}

pub fn only_selected_pods_need_the_webhook(site: &Site) {
    let select = |component| {
        let patch = json!({"spec": {"selector": {"app.kubernetes.io/component": component}}});
        site.sh(&format!("kubectl patch --namespace evalguard service/evalguard-admission --field-manager=helm --patch '{patch}'"))
            .success();
    };
    select("none");
    site.sh("kill -KILL $(pgrep --full '^evalguard kubernetes admit')").success();
    site.until("kubectl create --dry-run=server --filename probe.json 2>&1", "failed calling webhook");
    site.create(&pod("unselected", None, "")).success();
    site.sh("kubectl annotate pod first note=fine; kubectl delete pod unselected --wait=false").success();
    site.sh("kubectl label pod first evalguard.policy-").failure().stderr_has("failed calling webhook");
    select("admission");
}
