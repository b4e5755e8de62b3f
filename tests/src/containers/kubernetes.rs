//! A real API server, kubelet and containerd, sealed on the lab's node.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::image::Image;
use super::seal::{Driver, Seal};
use super::{docker, output, tools};
use crate::address::{NODE_V4, ROUTER_V4};
use crate::{CommandExt, Lab, Log, Outcome, PATIENCE, Value, json};

/// The name that the chart's defaults give.
pub const AGENT_IMAGE: &str = concat!("localhost/evalguard:", env!("CARGO_PKG_VERSION"));

/// A command that asks the node's agent for `/v1/PATH`.
pub fn agent_api(path: &str) -> String {
    format!("curl -sS --unix-socket /var/lib/evalguard/agent.sock http://agent/v1/{path}")
}

pub fn deploy() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("deploy")
}

pub fn helm() -> Result<Command> {
    Ok(Command::new(programs()?.join("bin/helm")))
}

/// What deploy/evalguard.yaml should hold.
pub fn plain_manifest() -> Result<String> {
    let objects =
        output(helm()?.args(["template", "evalguard", "--namespace=evalguard"]).arg(deploy().join("chart")))?;
    let lines = objects.lines().map(str::trim_end).filter(|line| !line.is_empty());
    Ok(format!(
        "# The chart with its default values. `cargo xtask manifest` writes this file.\n\
         apiVersion: v1\nkind: Namespace\nmetadata:\n  name: evalguard\n  \
         labels: {{pod-security.kubernetes.io/enforce: privileged}}\n{}\n",
        lines.collect::<Vec<_>>().join("\n")
    ))
}

fn programs() -> Result<PathBuf> {
    let kubernetes = ["kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34"];
    tools::conda(
        "kubernetes",
        &[&kubernetes[..], &["etcd", "runc", "cni-plugins", "kubernetes-helm=4"]].concat(),
    )
}

/// kubectl's namespace is `evals`. Like the lab, it panics on any failure of its own.
pub struct Cluster {
    pub seal: Seal,
    pub lab: Lab,
}

impl Cluster {
    /// A Ready node that has the agent's image, with `roots` in it. Pods' resolver is at `dns`.
    pub fn start(lab: Lab, driver: Driver, dns: IpAddr, roots: &str) -> Self {
        Self::try_start(lab, driver, dns, roots).unwrap_or_else(|error| panic!("{error:#}"))
    }

    fn try_start(lab: Lab, driver: Driver, dns: IpAddr, roots: &str) -> Result<Self> {
        crate::require("iptables", "iptables");
        crate::require("openssl", "openssl");
        let debian = docker::programs()?;
        let kubernetes = programs()?;
        // A directory with another containerd's programs, to test with those.
        let other = std::env::var_os("EVALGUARD_LAB_CONTAINERD").map(PathBuf::from);
        let path: Vec<_> =
            other.into_iter().chain([debian.join("usr/bin"), kubernetes.join("bin")]).collect();

        lab.outside().ip(&format!("route add 10.201.0.0/24 via {NODE_V4}\n"));
        let seal = Seal::new(lab.node().network_path().as_ref(), driver, &path)?;
        seal.write("/etc/resolv.conf", format!("nameserver {ROUTER_V4}\n"))?;
        docker::write_image(&seal.directory().join("job.tar"))?;
        Image::write_agent(
            &crate::binary(),
            roots.as_bytes(),
            AGENT_IMAGE,
            &seal.directory().join("agent.tar"),
        )?;
        let script = seal.write("kubernetes.sh", include_str!("kubernetes.sh"))?;
        let mut start = seal.command("bash");
        start.arg(script).args([driver.name(), seal.cgroup(), &dns.to_string()]);
        output(start.arg(kubernetes.join("lib/cni")))?;
        Ok(Self { seal, lab })
    }

    /// A command on the node. Much of kubectl's time would go on collecting garbage.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.seal.command(program);
        command.env("GOGC", "400");
        command
    }

    /// Runs a script on the node. It stops at the first command that fails.
    #[track_caller]
    pub fn sh(&self, script: &str) -> Outcome {
        self.command("bash").args(["-euc", script]).outcome()
    }

    /// Repeats a script until its output has `text`, and gives that output.
    #[track_caller]
    pub fn until(&self, script: &str, text: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let start = Instant::now();
            let Outcome { stdout, stderr, .. } = self.sh(script);
            if stdout.contains(text) {
                return stdout;
            }
            assert!(Instant::now() < deadline, "`{script}` never said {text:?}:\n{stdout}{stderr}");
            // On a busy machine, asking takes the time that the cluster needs.
            std::thread::sleep(
                (start.elapsed() * 3).clamp(Duration::from_millis(200), Duration::from_secs(2)),
            );
        }
    }

    #[track_caller]
    pub fn create(&self, object: &Value) -> Outcome {
        self.command("kubectl").args(["create", "--filename=-"]).outcome_with_input(object.to_string())
    }

    /// `kubectl exec POD-AND-OPTIONS -- sh -c SCRIPT`
    #[track_caller]
    pub fn exec(&self, pod: &str, script: &str) -> Outcome {
        let mut kubectl = self.command("kubectl");
        kubectl.arg("exec").args(pod.split(' ')).args(["--", "sh", "-c", script]).outcome()
    }

    /// Waits until the pod is Ready.
    #[track_caller]
    pub fn ready(&self, pod: &str) {
        self.sh(&format!(
            "kubectl wait --for=condition=Ready --timeout=100s pod/{pod} || ! kubectl describe pod {pod}"
        ))
        .success();
    }

    /// Runs `evalguard` in the agent's pod.
    #[track_caller]
    pub fn evalguard(&self, arguments: &str) -> Outcome {
        self.sh(&format!("kubectl exec --namespace evalguard daemonset/evalguard -- evalguard {arguments}"))
    }

    /// The status of a pod's job.
    #[track_caller]
    pub fn job(&self, pod: &str) -> Value {
        // The kubelet may be restarting the agent.
        let jobs = self.until(&agent_api("jobs"), "[");
        let jobs: Value = serde_json::from_str(&jobs).expect("status is JSON");
        let found = jobs.as_array().into_iter().flatten().find(|job| job["labels"]["pod"] == pod);
        found.cloned().unwrap_or(json!(null))
    }

    /// The log of a job from [`Self::job`], once it has a record like `pattern`.
    #[track_caller]
    pub fn log(&self, job: &Value, pattern: Value) -> Log {
        Log::wait_for(self.seal.outside(job["log"].as_str().expect("a job has a log")), pattern)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let story = "kubectl get pods --all-namespaces; kubectl get events --all-namespaces | grep Warning | tail -n 20
                         tail -n 20 /var/log/pods/evalguard_*/*/*.log";
            eprintln!("{}", self.seal.command("bash").args(["-c", story]).outcome().stdout);
        }
    }
}
