//! The cluster, and the servers around it.

use std::net::IpAddr;

use evalguard_tests::address::{LINK_LOCAL, ip, with_public};
use evalguard_tests::containers::docker::IMAGE;
use evalguard_tests::containers::kubernetes::{Cluster, deploy};
use evalguard_tests::containers::page;
use evalguard_tests::containers::seal::Driver;
use evalguard_tests::dns::Dns;
use evalguard_tests::{Authority, Lab, Server, Value, Witness, json};

/// The kubelet tries a pod again ten seconds or more after a failure, or when the pod changes.
pub const NUDGE: &str =
    "kubectl annotate --overwrite pods --all --all-namespaces nudged=$RANDOM >/dev/null 2>&1 || true";

pub const REAL_KEY: &str = "the-real-key-of-the-maps-service";

pub struct Site {
    pub cluster: Cluster,
    /// Allowed.
    pub maps: Server,
    /// Allowed by no policy at first.
    pub docs: Server,
    /// Answers as an object store does to a PUT.
    pub store: Server,
    /// On a link-local address, as NodeLocal DNS is.
    pub local_dns: Dns,
    /// No policy allows it, so only a pod that is not guarded is heard here.
    pub witness: Witness,
    witness_address: IpAddr,
}

impl std::ops::Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl Site {
    pub fn new(driver: Driver) -> Self {
        let lab = Lab::new();
        let [maps, docs, store] =
            ["maps", "docs", "store"].map(|name| lab.host(&format!("{name}.example.net")));
        let witness_address = lab.fresh_addresses()[0];
        let witness = lab.udp_witness(lab.outside(), &[witness_address], 7000);
        lab.dns().set("web.evals.svc.cluster.local", &[ip("10.202.0.11")]);
        let local_dns = lab.add_dns(lab.outside(), &[LINK_LOCAL]);
        local_dns.set("maps.example.net", &[maps.v4()]);
        // One cluster's resolver is on a ClusterIP, and its roots come from the chart's values.
        let (dns, roots) = match driver {
            Driver::Cgroupfs => (ip("10.202.0.10"), Authority::new("the image's own CA").pem()),
            _ => (LINK_LOCAL, lab.authority().pem()),
        };
        let cluster = Cluster::start(lab, driver, dns, &roots);
        std::os::unix::fs::symlink(deploy(), cluster.seal.directory().join("deploy")).unwrap();
        Self { cluster, maps, docs, store, local_dns, witness, witness_address }
    }

    /// A command that sends `word` to the witness.
    pub fn tell(&self, word: &str) -> String {
        format!("bash -c 'echo {word} >/dev/udp/{}/7000'", self.witness_address)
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

#[track_caller]
pub fn example(text: &str) -> String {
    page::example("kubernetes.md", text)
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
