//! Judging an OCI runtime specification. These types hold only the fields that are judged, so a
//! specification is edited as JSON, which loses nothing.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;

use crate::agent::escape::{self, Escape};

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Spec {
    pub root: Root,
    pub process: Process,
    pub mounts: Vec<Mount>,
    pub linux: Linux,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Root {
    pub path: PathBuf,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Process {
    pub args: Vec<String>,
    pub env: Vec<String>,
    /// Each set of capabilities, by its name.
    pub capabilities: BTreeMap<String, Vec<String>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Mount {
    pub destination: PathBuf,
    pub r#type: String,
    pub source: PathBuf,
    pub options: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Linux {
    pub namespaces: Vec<Namespace>,
    pub devices: Vec<Device>,
    pub resources: Resources,
    pub seccomp: Option<Seccomp>,
    pub readonly_paths: Vec<String>,
    pub uid_mappings: Vec<Mapping>,
}

#[derive(Debug, Deserialize)]
pub struct Mapping {
    #[serde(rename = "hostID")]
    pub first_on_node: u32,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Namespace {
    pub r#type: String,
    /// Empty for a new one.
    pub path: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub devices: Vec<Device>,
}

/// A device node, or a rule of the device cgroup. A missing or negative number is any number.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Device {
    pub path: String,
    pub allow: bool,
    pub r#type: String,
    pub major: Option<i64>,
    pub minor: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Seccomp {
    pub default_action: String,
}

impl Spec {
    /// The ways of escape in all but its bind mounts, which [`super::mounts`] judges.
    pub fn escapes(&self) -> Vec<Escape> {
        let mut escapes = self.process.escapes();
        let shared = ["network", "pid", "ipc", "uts", "mount"].into_iter().filter(|kind| !self.owns(kind));
        escapes.extend(shared.map(|kind| {
            let cause = format!("it shares the {kind} namespace of the node or of another container");
            Escape::new("namespaces", cause, "give it its own")
        }));
        escapes.extend(self.device_escape());
        if self.linux.seccomp.as_ref().is_none_or(|profile| super::seccomp::allows(&profile.default_action)) {
            let cause = "no seccomp profile confines it, so it can open sockets that the hooks do not see";
            escapes.push(Escape::new("seccomp", cause, "use the runtime's default profile"));
        }
        let writable = |kinds: &[&str]| {
            self.mounts.iter().any(|mount| kinds.contains(&mount.r#type.as_str()) && mount.is_writable())
        };
        // Docker's `userns-remap` mounts the tree writable, for users who own none of its files.
        let remapped =
            self.owns("user") && self.linux.uid_mappings.iter().all(|users| users.first_on_node != 0);
        if writable(&["cgroup", "cgroup2"]) && !remapped {
            let cause = "it can write the cgroup tree, and leave its cgroup";
            escapes.push(Escape::new("cgroup", cause, "start it unprivileged"));
        }
        if writable(&["sysfs"]) || !self.linux.readonly_paths.iter().any(|path| path == "/proc/sys") {
            let cause = "it can write /proc/sys or /sys, and have the kernel start a program on the node";
            escapes.push(Escape::new("node-files", cause, "keep the runtime's read-only system paths"));
        }
        escapes
    }

    /// Whether it gets a new namespace of this kind.
    pub fn owns(&self, kind: &str) -> bool {
        self.linux.namespaces.iter().any(|namespace| namespace.r#type == kind && namespace.path.is_empty())
    }

    fn device_escape(&self) -> Option<Escape> {
        let rules = self.linux.resources.devices.iter().filter(|rule| rule.allow);
        let device = self.linux.devices.iter().chain(rules).find(|device| !device.is_harmless())?;
        let what = if device.path.is_empty() { "devices of the node" } else { &device.path };
        let cause = format!("it can use {what}, which may lead to the node's disks or network");
        Some(Escape::new("devices", cause, "give it no device but a GPU"))
    }
}

impl Process {
    pub fn escapes(&self) -> Vec<Escape> {
        escape::capabilities(self.capabilities.values().flatten())
    }
}

impl Mount {
    pub fn is_bind(&self) -> bool {
        self.r#type == "bind" || self.options.iter().any(|option| option == "bind" || option == "rbind")
    }

    pub fn is_writable(&self) -> bool {
        let last = self.options.iter().rfind(|option| matches!(option.as_str(), "ro" | "rro" | "rw" | "rrw"));
        last.is_none_or(|option| option.ends_with('w'))
    }
}

impl Device {
    /// The devices that every container has (null, zero, full, the random ones, terminals), and GPUs.
    fn is_harmless(&self) -> bool {
        match (self.r#type.as_str(), self.major, self.minor) {
            ("c", Some(1), Some(3 | 5 | 7 | 8 | 9)) | ("c", Some(5), Some(0..=2)) | ("c", Some(136), _) => {
                true
            }
            ("c", Some(major), _) => is_gpu_driver(major),
            _ => false,
        }
    }
}

fn is_gpu_driver(major: i64) -> bool {
    let table = fs::read_to_string("/proc/devices").unwrap_or_default();
    let characters = table.lines().take_while(|line| !line.starts_with("Block"));
    characters.filter_map(|line| line.trim().split_once(' ')).any(|(number, driver)| {
        number.parse() == Ok(major)
            && (driver.starts_with("nvidia") || ["drm", "kfd", "accel"].contains(&driver))
    })
}
