//! Reading a pod's JSON, and writing the hold into it. Each edit changes nothing the second time.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::escapes::chooses_seccomp;
use crate::agent::escape;
use crate::kubernetes::hold::{ANNOTATION, MOUNT, Ticket, VOLUME};
use crate::kubernetes::settings::{Labels, RUN_LABEL};
use crate::state::Id;

pub const CONTAINERS: [&str; 3] = ["initContainers", "containers", "ephemeralContainers"];

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    CONTAINERS.iter().flat_map(|kind| items(&spec[kind]))
}

/// Whether all that the edits descend into is an object, or absent. From the API server it always is.
pub fn is_well_formed(pod: &Value) -> bool {
    let may_hold_fields = |value: &Value| value.is_object() || value.is_null();
    let spec = &pod["spec"];
    let holders = || containers(spec).chain([spec]);
    let contexts = || holders().map(|holder| &holder["securityContext"]);
    let metadata = [&pod["metadata"], &pod["metadata"]["annotations"]];
    holders()
        .chain(contexts())
        .chain(contexts().map(|it| &it["capabilities"]))
        .chain(metadata)
        .all(may_hold_fields)
}

/// The calls that the kubelet makes for a container's probes and hooks.
pub fn actions(container: &Value) -> impl Iterator<Item = &Value> {
    let probes = ["livenessProbe", "readinessProbe", "startupProbe"].map(|probe| &container[probe]);
    let hooks = ["postStart", "preStop"].map(|hook| &container["lifecycle"][hook]);
    probes
        .into_iter()
        .chain(hooks)
        .flat_map(|handler| ["httpGet", "tcpSocket", "grpc"].map(|kind| &handler[kind]))
}

pub fn labels(pod: &Value) -> Labels {
    serde_json::from_value(pod["metadata"]["labels"].clone()).unwrap_or_default()
}

pub fn annotation(pod: &Value) -> Option<&str> {
    pod["metadata"]["annotations"][ANNOTATION].as_str()
}

pub fn ticket(pod: &Value, hold: Id) -> Result<Ticket> {
    let is_job = |owner: &&Value| owner["kind"] == "Job" && owner["apiVersion"] == "batch/v1";
    let job = items(&pod["metadata"]["ownerReferences"]).find(is_job).map(|owner| &owner["name"]);
    let run = pod["metadata"]["labels"][RUN_LABEL].as_str().or(job.and_then(Value::as_str));
    let run =
        run.map(str::parse).transpose().with_context(|| format!("its label {RUN_LABEL} is not a run id"))?;

    let mut listen = Vec::new();
    for container in containers(&pod["spec"]) {
        let declared =
            items(&container["ports"]).filter(|port| port["protocol"].as_str().is_none_or(|it| it == "TCP"));
        // A probe that gives a name means a declared port.
        let ports =
            declared.map(|port| &port["containerPort"]).chain(actions(container).map(|call| &call["port"]));
        listen.extend(ports.filter_map(|port| u16::try_from(port.as_u64()?).ok()));
    }
    listen.sort_unstable();
    listen.dedup();
    let search =
        items(&pod["spec"]["dnsConfig"]["searches"]).flat_map(Value::as_str).map(String::from).collect();
    Ok(Ticket { version: 1, hold, run, listen, search, refused: None })
}

pub fn hold_pod(pod: &mut Value, ticket: &Ticket) {
    pod["metadata"]["annotations"][ANNOTATION] = json!(ticket).to_string().into();
    // Empty and read-only, and unlike an emptyDir no obstacle to draining a node.
    let volume = json!({"name": VOLUME, "downwardAPI": {"defaultMode": 0o444}});
    put(&mut pod["spec"]["volumes"], volume, |other| other["name"] == VOLUME);
    confine(&mut pod["spec"], ticket);
}

pub fn hold_container(container: &mut Value, ticket: &Ticket) {
    let mount = json!({"name": VOLUME, "mountPath": MOUNT, "readOnly": true});
    put(&mut container["volumeMounts"], mount, |other| {
        other["name"] == VOLUME || other["mountPath"] == MOUNT
    });
    if !container["securityContext"]["seccompProfile"].is_null() {
        confine(container, ticket);
    }
    let context = &mut container["securityContext"];
    // Only a refused pod gets here so. The runtime reads no seccomp profile for a privileged container.
    if context["privileged"] == true {
        context["privileged"] = false.into();
    }
    let added = escape::capabilities(items(&context["capabilities"]["add"]).flat_map(Value::as_str));
    // If it asks for NET_RAW, its policy tolerates that.
    if added.iter().all(|escape| escape.name != Some("NET_RAW")) {
        let drop = &mut context["capabilities"]["drop"];
        if items(drop).all(|name| name != "ALL") {
            put(drop, "NET_RAW".into(), |other| other == "NET_RAW");
        }
    }
}

/// Gives a specification or a container the pod's profile, unless its policy tolerates its own.
fn confine(holder: &mut Value, ticket: &Ticket) {
    if ticket.refused.is_some() || !chooses_seccomp(holder) {
        holder["securityContext"]["seccompProfile"] =
            json!({"type": "Localhost", "localhostProfile": ticket.profile()});
    }
}

/// Makes `item` the only one of its kind in a list, which is left as it is if that is so already.
fn put(list: &mut Value, item: Value, is_of_kind: impl Fn(&Value) -> bool) {
    if !items(list).filter(|other| is_of_kind(other)).eq([&item]) {
        *list = items(list).filter(|other| !is_of_kind(other)).cloned().chain([item]).collect();
    }
}
