//! The ways of escape in a pod's specification.

use std::path::Path;

use serde_json::Value;

use super::pod::{actions, items};
use crate::agent::escape::{self, Escape};
use crate::kubernetes::Settings;
use crate::kubernetes::hold::Ticket;
use crate::kubernetes::sandbox::{node_namespace, privileged};

/// With any other kind the pod names a server, and the node carries its data there.
const VOLUMES: [&str; 8] = [
    "configMap",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];

/// Those outside its containers.
pub fn of_pod(spec: &Value, settings: &Settings) -> Vec<Escape> {
    let shared = [("hostNetwork", "network"), ("hostPID", "pid"), ("hostIPC", "ipc")];
    let shared = shared.into_iter().filter(|(field, _)| spec[field] == true);
    let mut escapes: Vec<_> = shared.map(|(_, kind)| node_namespace(kind)).collect();
    escapes.extend(spec["runtimeClassName"].as_str().and_then(escape::runtime));
    escapes.extend(unconfined(spec));
    for (kind, source) in items(&spec["volumes"]).flat_map(Value::as_object).flatten() {
        if kind == "hostPath" {
            let path = source["path"].as_str().unwrap_or_default();
            // Only the very path: a pod could have left a symbolic link below it.
            if settings.host_paths.iter().all(|listed| listed != Path::new(path)) {
                let fix = "use a PersistentVolume, or list the path under `hostPaths` in the chart's values";
                escapes.push(Escape::new("node-files", format!("it mounts {path} of the node"), fix));
            }
        } else if kind != "name" && !VOLUMES.contains(&kind.as_str()) {
            let cause =
                format!("the node would carry the data of its {kind} volume to a server that the pod chose");
            escapes.push(Escape::new("volumes", cause, "use a PersistentVolumeClaim"));
        }
    }
    escapes
}

pub fn of_container(container: &Value) -> Vec<Escape> {
    let context = &container["securityContext"];
    let mut escapes = escape::capabilities(items(&context["capabilities"]["add"]).flat_map(Value::as_str));
    if context["privileged"] == true {
        escapes.push(privileged());
    }
    if context["procMount"] == "Unmasked" {
        escapes.push(Escape::new("node-files", "it can write /proc/sys", "remove procMount"));
    }
    escapes.extend(unconfined(container));
    if actions(container).any(|action| action["host"].as_str().is_some_and(|host| !host.is_empty())) {
        let cause = "a probe or hook has the kubelet call a host that the pod chose";
        escapes.push(Escape::new("probes", cause, "remove its `host`"));
    }
    escapes
}

/// Whether a pod's specification, or a container, names a seccomp profile that evalguard's cannot stand for.
pub fn chooses_seccomp(holder: &Value) -> bool {
    let profile = &holder["securityContext"]["seccompProfile"];
    let is_ours = profile["localhostProfile"].as_str().is_some_and(Ticket::is_profile);
    !(profile.is_null() || profile["type"] == "RuntimeDefault" || is_ours)
}

fn unconfined(holder: &Value) -> Option<Escape> {
    let cause = "it chooses a seccomp profile that may let it open sockets that the hooks do not see";
    chooses_seccomp(holder).then(|| Escape::new("seccomp", cause, "use RuntimeDefault, or name none"))
}
