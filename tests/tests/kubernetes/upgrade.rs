//! Replacing the agent, and removing it.

use evalguard_tests::address::LINK_LOCAL;
use evalguard_tests::{json, wait_until};

use crate::site::{Site, pod};

pub fn an_upgrade_under_traffic_leaves_no_moment_unguarded(site: &Site) {
    let traffic = format!(
        "while true; do {} 2>/dev/null; usleep 20000; done &
         while true; do curl -s --max-time 5 https://maps.example.net/traffic; usleep 200000; done",
        site.tell("traffic")
    );
    site.settle();
    site.start(&pod("traffic", Some("maps"), &traffic));
    let served = || site.maps.requests().iter().filter(|seen| seen.target == "/traffic").count();
    wait_until("the pod is served", || served() > 0);
    let (job, agent) =
        (site.job("traffic"), "kubectl get pods --namespace evalguard --output name | grep -v admission");
    let old = site.sh(agent).success().stdout;

    // The new agent's resolver is link-local, as with NodeLocal DNS.
    let local_dns = site.lab.add_dns(site.lab.outside(), &[LINK_LOCAL]);
    local_dns.set("maps.example.net", &[site.maps.v4()]);
    local_dns.set("store.example.net", &[site.store.v4()]);
    site.sh(&format!(
        "sed -i 's/10.202.0.10/{LINK_LOCAL}/' kubelet.yaml
         kill $(cat kubelet.pid); while [ -e /proc/$(cat kubelet.pid) ]; do sleep 0.1; done
         sh kubelet.sh </dev/null >>kubelet.log 2>&1 &"
    ))
    .success();
    site.sh(&site.helm("--set agent.annotations.release=next --force-conflicts")).success();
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

    site.start(&pod("link-local", Some("maps"), ""));
    let script = "cat /etc/resolv.conf; curl -sS https://maps.example.net";
    site.exec("link-local", script).success().stdout_has(&format!("nameserver {LINK_LOCAL}"));
    assert!(local_dns.names_asked().iter().any(|name| name.starts_with("maps.example.net")));
}

pub fn uninstalling_leaves_nothing(site: &Site) {
    let left =
        "find /var/lib/evalguard /var/lib/kubelet/seccomp /sys/fs/bpf/evalguard* -prune 2>/dev/null | wc -l";
    site.sh(left).stdout_has("3");
    site.sh(&site.helm("--set uninstall=true")).success();
    site.until("kubectl logs --namespace evalguard daemonset/evalguard", "waiting for guarded pods");
    site.sh(left).stdout_has("3");
    site.sh(
        "kubectl delete pods --all --wait=false; kubectl delete pods --all --namespace ruled --wait=false",
    )
    .success();
    site.sh("kubectl rollout status --namespace evalguard --timeout=100s daemonset/evalguard").success();
    site.sh("helm uninstall evalguard --namespace evalguard").success();
    site.until("pgrep --count --full '^evalguard'", "0");
    site.sh(left).stdout_has("0");
    let objects = "kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations,clusterroles,secrets -A -o name";
    site.sh(objects).success().never_says("evalguard");
    assert!(!site.witness.saw("traffic"));

    let manifest = evalguard_tests::containers::kubernetes::deploy().join("evalguard.yaml");
    site.sh(&format!("kubectl apply --dry-run=server --filename {}", manifest.display())).success();
}
