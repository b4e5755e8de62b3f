//! Replacing the agent, and removing it.

use evalguard_tests::{json, wait_until};

use crate::site::{Site, example, pod};

pub fn an_upgrade_under_traffic_leaves_no_moment_unguarded(site: &Site) {
    let traffic = format!(
        "while true; do {} 2>/dev/null; usleep 20000; done &
         while true; do curl -s --max-time 5 https://maps.example.net/traffic; usleep 200000; done",
        site.tell("traffic")
    );
    site.start(&pod("traffic", Some("maps"), &traffic));
    let served = || site.maps.requests().iter().filter(|seen| seen.target == "/traffic").count();
    wait_until("the pod is served", || served() > 0);
    let (job, agent) =
        (site.job("traffic"), "kubectl get pods --namespace evalguard --output name | grep -v admission");
    let old = site.sh(agent).success().stdout;

    let upgrade = "helm upgrade evalguard deploy/chart --namespace evalguard --reuse-values";
    // Another scene has edited the policies behind Helm's back.
    site.sh(&format!("{upgrade} --set agent.annotations.release=next --force-conflicts")).success();
    site.settle();
    assert_ne!(site.sh(agent).success().stdout, old);

    let so_far = served();
    wait_until("the pod is served again", || served() > so_far);
    let after = site.job("traffic");
    assert_eq!((&after["job"], &after["state"]), (&job["job"], &json!("enforcing")));
    assert!(after["requests"].as_u64().unwrap() >= so_far as u64, "{after}");
    assert!(after["denials"].as_u64() > job["denials"].as_u64(), "{after}");
    site.log(&after, json!({"event": "gap"}));
    assert!(!site.witness.saw("traffic"));
}

pub fn uninstalling_leaves_nothing(site: &Site) {
    let left =
        "find /var/lib/evalguard /var/lib/kubelet/seccomp /sys/fs/bpf/evalguard* -prune 2>/dev/null | wc -l";
    site.sh(left).stdout_has("3");
    let steps = example("helm uninstall");
    let (begin, finish) = steps.split_once('\n').unwrap();
    site.sh(begin).success();
    site.until("kubectl logs --namespace evalguard daemonset/evalguard", "waiting for guarded pods");
    site.sh(left).stdout_has("3");
    site.sh(
        "kubectl delete pods --all --wait=false; kubectl delete pods --all --namespace ruled --wait=false",
    )
    .success();
    site.sh(finish).success();
    site.until("pgrep --count --full '^evalguard'", "0");
    site.sh(left).stdout_has("0");
    let objects = "kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations,clusterroles,secrets -A -o name";
    site.sh(objects).success().never_says("evalguard");
    assert!(!site.witness.saw("traffic"));
}
