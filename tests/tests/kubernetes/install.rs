//! The ways to install.

use evalguard_tests::address::{ROUTER_V4, with_public};
use evalguard_tests::containers::kubernetes::AGENT_IMAGE;
use evalguard_tests::json;

use crate::site::{REAL_KEY, Site, example, pod, policy};

/// Installs the chart on a node where a selected pod runs already.
pub fn with_every_value(site: &Site) {
    site.sh("for name in evals ruled evalguard; do kubectl create namespace $name; done").success();
    let maps = "allow = ['maps.example.net']\n\
                [budget]\ndenials = 'unlimited'\n\
                [[host]]\nname = 'web.evals.svc.cluster.local'\nports = [80]\nprivate = ['10.202.0.0/24']\n\
                [[credential]]\nenv = 'MAPS_KEY'\nfrom_file = '/etc/evalguard/credentials/maps'\n\
                hosts = ['maps.example.net']\n\
                [[credential]]\nenv = 'DECLARED_KEY'\nfrom_file = '/etc/evalguard/credentials/maps'\n\
                hosts = ['maps.example.net']";
    let values = json!({
        "rules": [{"namespace": "ruled", "labels": {"app": "sandbox"}, "policy": "offline"}],
        "policies": {
            "maps": policy(maps),
            "tight": policy("allow = ['maps.example.net']\n[budget]\nrequests = 2"),
            "freeze": policy("allow = ['maps.example.net']\n[budget]\nrequests = 1\non_trip = 'freeze'"),
            "kill": policy("allow = ['maps.example.net']\n[budget]\nrequests = 1\non_trip = 'kill'"),
            "live": policy("allow = ['maps.example.net']"),
        },
        "secrets": {"credentials": "credentials", "signingKey": "signing", "shipping": "shipping"},
        "upstreamRoots": "roots",
        "admission": {"replicas": 1},
    });
    let ship = "endpoint = 'https://store.example.net'\nbucket = 'logs'\nregion = 'lab'\nretain = '1d'\n\
                credentials_file = 'credentials'\n";
    for (name, text) in [
        ("values.json", values.to_string().as_str()),
        ("roots.pem", &site.lab.authority().pem()),
        ("ship.toml", ship),
        ("credentials", "[default]\naws_access_key_id = lab\naws_secret_access_key = lab\n"),
    ] {
        site.seal.write(name, text).unwrap();
    }
    // The lab's name server stands behind the ClusterIP of the cluster's DNS.
    let ports = json!([{"name": "udp", "port": 53, "protocol": "UDP"}, {"name": "tcp", "port": 53}]);
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "dns"},
        "spec": {"clusterIP": "10.202.0.10", "ports": ports}});
    let slice = json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "dns", "labels": {"kubernetes.io/service-name": "dns"}},
        "ports": ports, "endpoints": [{"addresses": [ROUTER_V4]}]});
    for namespace in ["evals", "ruled"] {
        site.until(&format!("kubectl get serviceaccounts --namespace {namespace}"), "default");
    }
    let older = pod("older", Some("maps"), "");
    site.create(&json!({"apiVersion": "v1", "kind": "List", "items": [service, slice, older]})).success();
    site.sh(&format!(
        "openssl genpkey -algorithm ed25519 -out log.key
         chmod 600 credentials
         create() {{ kubectl create --namespace evalguard \"$@\"; }}
         create secret generic credentials --from-literal=maps={REAL_KEY}
         create secret generic signing --from-file=log.key
         create secret generic shipping --from-file=ship.toml --from-file=credentials
         create configmap roots --from-file=ca.crt=roots.pem"
    ))
    .success();
    site.ready("older");
    site.sh("helm install evalguard deploy/chart --namespace evalguard --values values.json").success();
    site.settle();
}

pub fn as_the_manual_says(site: &Site) {
    // The policy is the last of the values, and the lab's hosts are on reserved ranges.
    let public: String = with_public("").lines().map(|line| format!("    {line}\n")).collect();
    site.seal.write("values.yaml", example("# values.yaml") + &public).unwrap();
    site.seal.write("maps.key", REAL_KEY).unwrap();
    let pushed = AGENT_IMAGE.replace("localhost", "registry.corp.example");
    site.sh(&format!("ctr --namespace k8s.io images tag {AGENT_IMAGE} {pushed}")).success();
    site.sh(&example("helm install")).success();
    site.settle();
    site.sh(&example("kubectl run")).success().stdout_has(" task ");
    site.exec("task", "curl -fsS -H \"Authorization: Bearer $MAPS_KEY\" https://maps.example.net").success();
    assert_eq!(site.maps.requests()[0].header("authorization").unwrap(), format!("Bearer {REAL_KEY}"));

    let watch = example("evalguard report JOB").replace("AGENT", "daemonset/evalguard");
    let job = site.job("task");
    site.sh(&watch.replace("JOB", job["job"].as_str().unwrap())).success().stdout_has("maps.example.net");
    site.sh("kubectl delete pod task --grace-period=1 --wait=false").success();
}

pub fn from_the_plain_manifest(site: &Site) {
    site.sh("kubectl apply --filename deploy/evalguard.yaml").success();
    let offline = pod("offline", Some("offline"), &site.tell("offline"));
    site.settle();
    site.start(&offline);
    site.log(&site.job("offline"), json!({"event": "deny", "port": 7000}));
    assert!(!site.witness.saw("offline"));
}
