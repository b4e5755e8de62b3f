//! What the node shows of a pod's sandbox: its cgroup, and containerd's files about it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::nri::Pod;
use crate::agent::escape::{self, Escape};
use crate::container::{oci, seccomp};
use crate::sys::cgroup::{self, Cgroup};

#[derive(Clone)]
pub struct Sandbox {
    /// Its pause process.
    pub pid: u32,
    /// The pod's cgroup, which holds all of its containers and outlives them.
    pub cgroup: PathBuf,
    /// containerd's shim, which works in the sandbox's bundle, beside those of the containers.
    shim: PathBuf,
}

impl Sandbox {
    /// `None` if the sandbox has no process in a cgroup of its own on this node.
    pub fn find(pod: &Pod) -> Option<Self> {
        // Some releases of containerd leave `pid` out.
        let members = || Cgroup::open(pod.linux.cgroup_parent.as_ref()).map(|cgroup| cgroup.processes());
        std::iter::once(pod.pid).chain(std::iter::once_with(members).flatten().flatten()).find_map(|pid| {
            let cgroup = pod_cgroup(&cgroup::of_process(pid).ok()?, &pod.uid, &pod.id)?;
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim();
            Some(Self { pid, cgroup, shim: Path::new("/proc").join(parent) })
        })
    }

    pub fn netns(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.pid).into()
    }

    /// The OCI bundle of the sandbox, or of one of its containers.
    pub fn bundle(&self, id: &str) -> PathBuf {
        self.shim.join("cwd/..").join(id)
    }

    /// A path of the node, as the agent can open it.
    pub fn on_node(&self, path: &str) -> PathBuf {
        self.shim.join("root").join(path.trim_start_matches('/'))
    }

    /// What the runtime was really told to run.
    pub fn specification(&self, id: &str) -> Result<Value> {
        let bytes = fs::read(self.bundle(id).join("config.json"));
        Ok(serde_json::from_slice(&bytes.context("cannot read its OCI bundle: evalguard needs containerd")?)?)
    }

    /// The sandbox's ways of escape, and the seccomp profile for the pod's containers. The kubelet
    /// gives every sandbox the runtime's default profile, which has no file of its own.
    pub fn examine(&self, pod: &Pod) -> Result<(Vec<Escape>, Value)> {
        let mut json = self.specification(&pod.id)?;
        let namespaces = oci::Spec::deserialize(&json)?.linux.namespaces;
        let shared = |kind: &&str| namespaces.iter().all(|namespace| namespace.r#type != *kind);
        let mut escapes: Vec<_> =
            ["network", "pid", "ipc"].into_iter().filter(shared).map(node_namespace).collect();
        // A handler's name need not say what it runs, and the default handler has none.
        let shim = fs::read_link(self.shim.join("exe")).unwrap_or_default();
        let runtime = fs::read_to_string(self.bundle(&pod.id).join("runtime")).unwrap_or_default();
        let names = [&shim, Path::new(&runtime)].into_iter().flat_map(|path| path.file_name()?.to_str());
        escapes.extend(names.flat_map(escape::runtime));
        let mut profile = json["linux"]["seccomp"].take();
        if profile.is_null() {
            escapes.push(privileged());
        } else {
            seccomp::narrow(&mut profile);
        }
        Ok((escapes, profile))
    }
}

pub fn node_namespace(kind: &str) -> Escape {
    let cause = format!("it shares the node's {kind} namespace");
    match kind {
        "network" => Escape::fatal(cause, "remove hostNetwork"),
        _ => Escape::new("namespaces", cause, format!("remove host{}", kind.to_ascii_uppercase())),
    }
}

pub fn privileged() -> Escape {
    Escape::fatal("it is privileged, so it can leave its cgroup and remove the hooks", "remove privileged")
}

/// The pod's cgroup above that of its sandbox, as either cgroup driver names them.
fn pod_cgroup(leaf: &Path, uid: &str, sandbox: &str) -> Option<PathBuf> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let (cgroupfs, systemd) = (format!("pod{uid}"), format!("-pod{}.slice", uid.replace('-', "_")));
    let is_pod = |path: &&Path| name(path) == cgroupfs || name(path).ends_with(&systemd);
    leaf.parent().filter(|_| name(leaf).contains(sandbox)).filter(is_pod).map(Path::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pods_cgroup_is_found_under_both_drivers_in_all_three_classes() {
        let find = |leaf: &str| pod_cgroup(leaf.as_ref(), "12-34", "5ab0");
        for (pod, sandbox) in [
            ("/kubepods/pod12-34", "5ab0"),
            ("/kubepods/burstable/pod12-34", "5ab0"),
            ("/kubepods/besteffort/pod12-34", "5ab0"),
            ("/kubepods.slice/kubepods-pod12_34.slice", "cri-containerd-5ab0.scope"),
            (
                "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod12_34.slice",
                "cri-containerd-5ab0.scope",
            ),
            (
                "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod12_34.slice",
                "cri-containerd-5ab0.scope",
            ),
        ] {
            assert_eq!(find(&format!("{pod}/{sandbox}")).unwrap(), Path::new(pod));
        }
        for other in ["/", "/kubepods/pod12-35/5ab0", "/kubepods/pod12-34/77cc", "/system.slice/5ab0"] {
            assert_eq!(find(other), None, "{other}");
        }
    }
}
