//! The cluster, the servers around it, and the chart's installation.

use evalguard_tests::address::{ROUTER_V4, ip, with_public};
use evalguard_tests::containers::docker::IMAGE;
use evalguard_tests::containers::kubernetes::{Cluster, deploy};
use evalguard_tests::{Server, Value, Witness, json};

pub const REAL_KEY: &str = "the-real-key-of-the-maps-service";

pub struct Site {
    pub cluster: Cluster,
    /// Allowed.
    pub maps: Server,
    /// Allowed by no policy at first.
    pub docs: Server,
    /// Answers as an object store does to a PUT.
    pub store: Server,
    /// No policy allows it, so only a pod that is not guarded is heard here.
    pub witness: Witness,
    witness_address: String,
}

impl std::ops::Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Site {
    pub fn new() -> Self {
        let cluster = Cluster::start();
        let lab = &cluster.lab;
        let [maps, docs, store] =
            ["maps", "docs", "store"].map(|name| lab.host(&format!("{name}.example.net")));
        let address = lab.fresh_addresses()[0];
        let witness = lab.udp_witness(lab.outside(), &[address], 7000);
        lab.dns().set("web.evals.svc.cluster.local", &[ip("10.202.0.80")]);
        Self { cluster, maps, docs, store, witness, witness_address: address.to_string() }
    }

    /// A command that sends `word` to the witness.
    pub fn tell(&self, word: &str) -> String {
        format!("bash -c 'echo {word} >/dev/udp/{}/7000'", self.witness_address)
    }

    /// `helm upgrade --install` with the site's values.
    pub fn helm(&self, options: &str) -> String {
        let chart = deploy().join("chart");
        format!(
            "helm upgrade --install evalguard {} --namespace evalguard --values values.json {options}",
            chart.display()
        )
    }

    #[track_caller]
    pub fn start(&self, pod: &Value) {
        self.create(pod).success();
        self.ready(pod["metadata"]["name"].as_str().unwrap());
    }

    /// Waits until `kubectl describe pod` has `text`.
    #[track_caller]
    pub fn described(&self, pod: &str, text: &str) -> String {
        self.until(&format!("kubectl describe pod {pod}"), text)
    }

    #[track_caller]
    pub fn field(&self, pod: &str, path: &str) -> String {
        self.sh(&format!("kubectl get pod {pod} --output 'jsonpath={{{path}}}'")).success().stdout
    }

    /// Waits for the chart's pods, and for the webhook to be reached through its Service.
    pub fn settle(&self) {
        let probe = self.seal.write("probe.json", pod("probe", Some("maps"), "true").to_string()).unwrap();
        self.sh("kubectl rollout status --namespace evalguard --timeout=100s daemonset,deployment").success();
        self.until(&format!("kubectl create --dry-run=server --filename {}", probe.display()), "created");
    }
}

pub fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "image": IMAGE, "command": ["sh", "-c", script]})
}

/// A pod whose one container runs `script`, and then stays.
pub fn pod(name: &str, policy: Option<&str>, script: &str) -> Value {
    let labels = policy.map_or(json!({}), |policy| json!({"evalguard.policy": policy}));
    let main = container("main", &format!("{script}\nexec tail -f /dev/null"));
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels},
        "spec": {"containers": [main], "terminationGracePeriodSeconds": 0},
    })
}

pub fn policy(text: &str) -> String {
    with_public(&format!("version = 1\n{text}"))
}

/// Installs the chart on a node where a selected pod runs already.
pub fn install(site: &Site) {
    let maps = "allow = ['maps.example.net']\n\
                [budget]\ndenials = 'unlimited'\n\
                [[host]]\nname = 'web.evals.svc.cluster.local'\nports = [80]\nprivate = ['10.202.0.0/24']\n\
                [[credential]]\nenv = 'MAPS_KEY'\nfrom_file = '/etc/evalguard/credentials/maps'\n\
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
                credentials_file = '/etc/evalguard/shipping/credentials'\n";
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
    let older = pod("older", Some("maps"), "");
    site.create(&json!({"apiVersion": "v1", "kind": "List", "items": [service, slice, older]})).success();
    site.sh(&format!(
        "openssl genpkey -algorithm ed25519 -out log.key
         openssl pkey -in log.key -pubout -out log.pub
         create() {{ kubectl create --namespace evalguard \"$@\"; }}
         create secret generic credentials --from-literal=maps={REAL_KEY}
         create secret generic signing --from-file=log.key
         create secret generic shipping --from-file=ship.toml --from-file=credentials
         create configmap roots --from-file=ca.crt=roots.pem"
    ))
    .success();
    site.ready("older");
    site.sh(&site.helm("")).success();
    site.settle();
}
