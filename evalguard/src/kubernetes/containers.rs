//! A guarded pod's containers: what each is given when it is created, and checked for when it starts.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::hold;
use super::nri::{Adjustment, Container, Mount, Pod, Variable};
use super::pods::Pods;
use super::sandbox::Sandbox;
use crate::agent::escape;
use crate::container::{Trust, environment, oci};
use crate::policy::Policy;
use crate::text::Inert;

/// Kubernetes' own limit on a Secret or a ConfigMap.
const LARGEST_OBJECT: u64 = 1 << 20;

/// Screens the container's environment, gives it tokens and the CA, and lifts its hold.
pub fn create(pods: &Pods, pod: &Pod, container: &Container) -> Result<Adjustment> {
    let (job, sandbox) = pods.guarded(pod)?;
    let policy = job.spec().policy.clone();
    let text =
        |list: &[Vec<u8>]| list.iter().map(|item| String::from_utf8_lossy(item).into()).collect::<Vec<_>>();
    let entries: Vec<String> = text(&container.env);
    let screened = environment::screen(&policy, &entries, &text(&container.args))?;
    refuse_doubled_credentials(&policy, &entries)?;
    container.mounts.iter().try_for_each(|mount| screen_volume(&policy, &sandbox, mount))?;

    let mut variables = screened.complete(&job)?;
    // What the gate dropped is emptied, because containerd ignores a plugin's removals before 1.7.26.
    for name in entries.iter().flat_map(|entry| entry.split('=').next()) {
        if variables.iter().all(|(kept, _)| kept != name) {
            variables.push((name.into(), String::new()));
        }
    }
    variables.retain(|(name, value)| !entries.contains(&format!("{name}={value}")));
    let bind = |source: &Path, destination: &str| Mount {
        destination: destination.into(),
        kind: "bind".into(),
        source: source.display().to_string(),
        options: ["bind", "ro", "nosuid", "nodev", "noexec"].map(String::from).into(),
    };
    Ok(Adjustment {
        mounts: vec![bind(&pods.trust.directory()?, Trust::MOUNT), bind(hold::MOUNT.as_ref(), hold::MOUNT)],
        env: variables.into_iter().map(|(name, value)| Variable { name, value }).collect(),
    })
}

/// Judges what the runtime really made, which admission cannot see: device plugins, other NRI
/// plugins and the runtime's own defaults all add to it.
pub fn start(pods: &Pods, pod: &Pod, container: &Container) -> Result<()> {
    let (job, sandbox) = pods.guarded(pod)?;
    let mut escapes = oci::Spec::deserialize(sandbox.specification(&container.id)?)?.escapes();
    // It shares them with its sandbox, whose own have been judged.
    escapes.retain(|escape| escape.name != Some("namespaces"));
    escape::judge(escapes, &job.spec().policy)?.into_iter().try_for_each(|name| job.tolerate(name))?;
    pods.trust.install(&sandbox.bundle(&container.id).join("rootfs"))
}

/// A variable that both the image and the pod set is listed twice. containerd puts a plugin's value
/// in the place of the first, and then overwrites it with the second, which may be the real credential.
fn refuse_doubled_credentials(policy: &Policy, entries: &[String]) -> Result<()> {
    for name in environment::replaced(policy) {
        ensure!(
            entries.iter().filter(|entry| entry.split('=').next() == Some(name)).count() < 2,
            "both its image and its pod set {name}, so containerd would keep the pod's value: remove it \
             from the pod, since evalguard gives the container its tokens"
        );
    }
    Ok(())
}

/// Refuses a Secret or ConfigMap that would hand the container a credential's real value.
fn screen_volume(policy: &Policy, sandbox: &Sandbox, mount: &Mount) -> Result<()> {
    let kinds = ["/kubernetes.io~secret/", "/kubernetes.io~configmap/", "/kubernetes.io~projected/"];
    let source = sandbox.on_node(&mount.source);
    let is_object = kinds.iter().any(|kind| mount.source.contains(kind))
        || (mount.source.contains("/volume-subpaths/") && source.is_file());
    if policy.credentials.is_empty() || !is_object {
        return Ok(());
    }
    let mut contents = Vec::new();
    for file in walkdir::WalkDir::new(source).into_iter().flatten() {
        if file.metadata().is_ok_and(|found| found.is_file() && found.len() <= LARGEST_OBJECT) {
            let bytes = fs::read(file.path()).context("cannot read one of its volumes")?;
            contents.push(String::from_utf8_lossy(&bytes).into_owned());
        }
    }
    ensure!(
        environment::screen(policy, &[], &contents).is_ok(),
        "its volume at {} holds one of the policy's real credentials: use the token in its environment",
        Inert(&mount.destination)
    );
    Ok(())
}
